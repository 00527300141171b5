"""Privacy mechanisms that both ends use. They have no I/O and need no torch."""
