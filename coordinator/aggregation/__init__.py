"""Turns the updates of one round into a delta for the global model. Its only I/O is the spool it is given."""
