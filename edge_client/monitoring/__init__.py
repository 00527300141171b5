"""Progress and status reporting."""
