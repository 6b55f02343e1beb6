"""Replication of changes between vehicles over MQTT. See docs/fleet.md."""
