"""Live prediction: video sources, and the publication of predictions over MQTT."""
