"""The read-only status page and its HTTP API."""
