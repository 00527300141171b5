"""The layers that score how far an input is from a client's own data. All fitted state is local."""
