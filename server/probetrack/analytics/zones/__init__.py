"""Zone membership of uncertain positions, and the transitions between zones."""
