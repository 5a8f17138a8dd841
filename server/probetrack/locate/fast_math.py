"""Float32 exp and log with an error under 1e-4, written so that LLVM can vectorise loops."""

import math

import numpy as np

from probetrack.common.jit import routine

f32 = np.float32

# Far enough above the smallest float32 that products stay normal: subnormal arithmetic is slow.
MIN_EXP_ARGUMENT = f32(-55.0)
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_LOG_2, _LOG2_E = f32(math.log(2)), f32(1 / math.log(2))


@routine
def exp(value: np.float32) -> np.float32:
    """Return exp(max(value, MIN_EXP_ARGUMENT)), as 2^n times a 4th-order Taylor polynomial."""
    log2_result = max(value, MIN_EXP_ARGUMENT) * _LOG2_E
    biased_exponent = np.int32(log2_result + f32(_EXPONENT_BIAS + 0.5))
    remainder = (log2_result - f32(np.int32(biased_exponent - _EXPONENT_BIAS))) * _LOG_2
    series = f32(1) + remainder * (
        f32(1) + remainder * (f32(1 / 2) + remainder * (f32(1 / 6) + remainder * f32(1 / 24)))
    )
    return f32(series * np.int32(biased_exponent << _MANTISSA_BITS).view(f32))


@routine
def log(value: np.float32) -> np.float32:
    """Return log(value), from the exponent bits and two terms of the mantissa's atanh series."""
    bits = f32(value).view(np.int32)
    exponent = np.int32((bits >> _MANTISSA_BITS) - _EXPONENT_BIAS)
    mantissa = np.int32(bits - (exponent << _MANTISSA_BITS)).view(f32)
    ratio = (mantissa - f32(math.sqrt(2))) / (mantissa + f32(math.sqrt(2)))
    return f32((f32(exponent) + f32(0.5)) * _LOG_2 + ratio * (f32(2) + ratio * ratio * f32(2 / 3)))
