"""The activations of the fused batch norm kernel and their derivatives, in a form that the compiler vectorizes."""

from typing import Any

import numpy as np
from numpy import float32, uint32
from numpy.polynomial import Chebyshev, Polynomial
from torch import nn

from skyablate.nn.kernels.jit import compile_inline

PIECEWISE_LINEAR, SILU, MISH = range(3)
ZERO, ONE, TWO = float32(0), float32(1), float32(2)
LOG2_E = float32(np.log2(np.e))
ROUNDING_OFFSET = float32(1.5 * 2**23)  # adding it leaves the nearest integer in the low mantissa bits
MAX_EXPONENT = float32(30)
# Approximates 2^x on [-0.5, 0.5] with a relative error of 3e-7; lowest degree first.
EXP2_POLYNOMIAL = tuple(Chebyshev.interpolate(np.exp2, 5, (-0.5, 0.5)).convert(kind=Polynomial).coef.astype(float32))


def get_activation_spec(activation: nn.Module) -> tuple[int, float] | None:
    """Return the kernel's activation code and negative slope for `activation`, or None if it is unsupported."""
    if type(activation) is nn.LeakyReLU:
        return PIECEWISE_LINEAR, activation.negative_slope
    return {
        nn.SiLU: (SILU, 0.0),
        nn.Mish: (MISH, 0.0),
        nn.ReLU: (PIECEWISE_LINEAR, 0.0),
        nn.Identity: (PIECEWISE_LINEAR, 1.0),
    }.get(type(activation))


@compile_inline
def _approximate_exp(x: Any) -> Any:
    """Return exp(x), clamped to [2^-30, 2^30], where the gates are saturated. `math.exp` is not vectorized."""
    exponent = min(max(x * LOG2_E, -MAX_EXPONENT), MAX_EXPONENT)
    rounded = float32(exponent + ROUNDING_OFFSET)
    fraction = exponent - (rounded - ROUNDING_OFFSET)
    a, b, c, d, e, f = EXP2_POLYNOMIAL
    mantissa = float32(a + fraction * (b + fraction * (c + fraction * (d + fraction * (e + fraction * f)))))
    return uint32(mantissa.view(uint32) + uint32(rounded.view(uint32) << 23)).view(float32)


@compile_inline
def evaluate_activation(z: Any, activation_code: int, negative_slope: Any) -> tuple[Any, Any]:
    """Return the value and the derivative of the activation at the scalar `z`."""
    if activation_code == SILU:
        gate = ONE / (ONE + _approximate_exp(-z))
        return z * gate, gate * (ONE + z * (ONE - gate))
    if activation_code == MISH:
        # tanh(softplus(z)) = n / (n + 2), where n = e (e + 2) and e = exp(z).
        e = _approximate_exp(z)
        n = e * (e + TWO)
        inverse = ONE / (n + TWO)
        return z * n * inverse, (n + z * TWO * TWO * e * (e + ONE) * inverse) * inverse
    slope = ONE if z > ZERO else negative_slope
    return z * slope, slope
