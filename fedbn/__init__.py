"""Code shared by the coordinator, the clients and the inference runtime."""
