"""Readers of file formats. They are independent of modalities and task types."""
