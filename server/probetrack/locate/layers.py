"""Decode a layer index: 2 * floor for a floor's interior, 2 * floor + 1 for the band around it."""

from probetrack.common.jit import routine


@routine
def get_layer_floor(layer: int) -> int:
    return layer // 2


@routine
def is_outside_layer(layer: int) -> bool:
    return layer % 2 == 1
