"""`fedbn-sim compare`: runs several methods on the same clients and recommends one."""
