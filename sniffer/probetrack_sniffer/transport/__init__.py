"""Delivery of batches to the server: connections, clock synchronization and the spool."""
