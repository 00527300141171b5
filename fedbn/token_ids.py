"""Reserved token ids. Exported models depend on these values, so they must not change."""

PADDING, LINE_START, UNKNOWN_WORD, FIRST_WORD = range(4)
NO_TARGET = -100
"""The target of a sequence index that the loss and the metrics ignore."""
