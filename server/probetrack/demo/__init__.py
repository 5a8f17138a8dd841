"""`probetrack demo`: a temporary server, and a simulated museum that feeds it."""
