"""Readers and writers for site, model, CSV, capture, image and backup files."""
