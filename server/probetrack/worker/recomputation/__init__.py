"""Compute a key day again from the archived readings, and replace its stored results."""
