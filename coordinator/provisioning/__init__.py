"""`fedbn-coordinator provision`: certificates and a Mosquitto configuration for mutual TLS."""
