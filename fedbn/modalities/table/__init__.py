"""The table modality."""
