"""The MQTT transport: broker settings, topic names and a connection that reconnects automatically."""
