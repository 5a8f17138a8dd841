"""Alternative trackers, which the default one is compared with."""
