"""A client's local samples, loaded from files or from a PyTorch dataset."""
