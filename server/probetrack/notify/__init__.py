"""Deliver events and state to other systems: webhooks, MQTT and Home Assistant."""
