"""Refine the positions of a visit with the bursts before and after each one."""
