"""Estimate and correct the differences between sniffers' clocks."""
