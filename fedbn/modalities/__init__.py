"""Modality plug-ins: what a model takes as input. Importing them loads neither torch nor pydantic."""
