"""The radio model, and the maps of RSSI and detection probability computed from it."""
