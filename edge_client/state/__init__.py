"""The persistent state of a client."""
