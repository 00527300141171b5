"""Decides whether a new export may replace the deployed file."""
