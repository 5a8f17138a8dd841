"""The read side: from stored sums to occupancy, visits, dwell and heat maps."""
