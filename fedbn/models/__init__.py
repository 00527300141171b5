"""Built-in and custom models, and the introspection of their tensors."""
