"""Sine, cosine and tanh without branches or calls, so that a loop over them is vectorized.

The C library's versions take most of a plant's step. These agree with them to a few units in the last place.
"""

import math

import numpy as np

from ctrl_rl.jit import inlined

MAX_REDUCED_ANGLE = 1e5
"""Up to this magnitude, the products with the first two parts of π are exact."""
PI_PARTS = (3.1415926534682512, 1.2154201012607932e-10, 4.044532497591901e-21)
"""Their sum is π. The first two have 33 significant bits, for Cody and Waite's argument reduction."""
SINE_COEFFICIENTS = np.array([(-1) ** k / math.factorial(2 * k + 1) for k in range(10, 0, -1)])
"""Of x²¹, x¹⁹, ..., x³. The remainder is below 2e-18 for |x| <= π/2."""
TANH_SATURATION = 20.0
"""Beyond this, tanh rounds to 1."""
DOUBLING_COUNT = 7
EXPM1_COEFFICIENTS = np.array([1 / math.factorial(k) for k in range(12, 0, -1)])
"""Of x¹², x¹¹, ..., x. They suffice for |x| <= 2 · TANH_SATURATION / 2**DOUBLING_COUNT."""


@inlined
def compute_shifted_sine(angle: float, shift: float) -> float:
    """Return sin(angle + shift·π), for |angle| <= MAX_REDUCED_ANGLE. A `shift` of ½ gives the cosine."""
    half_turns = np.rint(angle * (1 / math.pi) + shift)
    multiple = half_turns - shift
    reduced = angle - multiple * PI_PARTS[0] - multiple * PI_PARTS[1] - multiple * PI_PARTS[2]
    square = reduced * reduced
    series = 0.0
    for index in range(len(SINE_COEFFICIENTS)):
        series = (series + SINE_COEFFICIENTS[index]) * square
    sine: float = reduced + reduced * series
    is_even = np.floor(half_turns / 2) == half_turns / 2
    return sine if is_even else -sine


@inlined
def compute_tanh(x: float) -> float:
    """Return tanh(x), as −e/(e + 2) with e = exp(−2|x|) − 1, which has no cancellation near zero."""
    magnitude = TANH_SATURATION if abs(x) > TANH_SATURATION else abs(x)  # NaN propagates
    reduced = magnitude * (-2 / 2**DOUBLING_COUNT)
    expm1 = 0.0
    for index in range(len(EXPM1_COEFFICIENTS)):
        expm1 = (expm1 + EXPM1_COEFFICIENTS[index]) * reduced
    for _ in range(DOUBLING_COUNT):
        expm1 = expm1 * (expm1 + 2)
    return math.copysign(expm1 / (expm1 + 2), x)
