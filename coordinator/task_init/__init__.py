"""Drafts a task from sample data, for `fedbn-coordinator init`."""
