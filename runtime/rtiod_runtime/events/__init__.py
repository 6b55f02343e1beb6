"""One event for each tracked object, written to files and published over MQTT."""
