"""The client side of the round protocol: the state machine, its jobs and the worker that executes them."""
