"""The tables of a task file, one module each. Does not import torch."""
