"""The persistent state of a run, and its storage."""
