"""Board profiles, board detection, resource limits and thermal management."""
