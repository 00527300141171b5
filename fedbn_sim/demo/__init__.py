"""`fedbn-sim demo`: a complete federated run, export and inference on one computer."""
