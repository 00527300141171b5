"""The time series modality."""
