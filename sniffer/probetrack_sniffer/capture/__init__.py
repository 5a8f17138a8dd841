"""Frame sources (radios, pipes, TZSP, capture files) and 802.11 frame parsing."""
