"""`edge-client evaluate`: the metrics, confusion matrix and worst mistakes of a stored model."""
