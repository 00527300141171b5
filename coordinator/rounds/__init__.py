"""The coordinator side of the round protocol, without I/O: events are the input and actions are the output."""
