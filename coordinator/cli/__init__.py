"""The `fedbn-coordinator` command line, with one module for each command."""
