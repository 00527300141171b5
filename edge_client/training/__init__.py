"""Training, personalization and evaluation of one client's model."""
