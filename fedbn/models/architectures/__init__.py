"""The built-in architectures. Their submodule and buffer names are `state_dict` keys, which checkpoints store."""
