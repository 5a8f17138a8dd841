"""Single-burst position estimators, and the measurement model that the trackers share."""
