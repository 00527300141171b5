"""The `fedbn-export` and `fedbn-predict` commands."""
