"""Task type plug-ins: what a model predicts. Importing them loads neither torch nor pydantic."""
