"""The default tracker: an interacting multiple model (IMM) filter of unscented Kalman filters."""
