"""Adapters that convert third-party systems' reports into sniffer batches."""
