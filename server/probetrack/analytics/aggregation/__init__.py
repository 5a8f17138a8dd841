"""The write side: from positions to the sums that the roll-ups store."""
