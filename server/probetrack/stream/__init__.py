"""Redis keys, streams and message formats."""
