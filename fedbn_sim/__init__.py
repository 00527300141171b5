"""In-process simulation of federated runs, the method comparison and the demo."""
