"""How far a correct result may lie from the oracle's, for each element."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxconv.oracle import bounds
from jaxconv.oracle.contraction import Contraction
from jaxconv.oracle.norm import NormCall
from jaxconv.oracle.transposed import convolution_of
from jaxconv.spec.conv_arguments import OpName


def error_bound(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    positions: ArrayLike | None = None,
    op: OpName = "conv",
    **options: Any,
) -> np.ndarray:
    """Returns how far a correct result may lie from each element of `oracle.conv`.

    It is float64, and zero where the contract fixes every bit.
    """
    call = convolution_of(x, w, bias, positions, op, **options)
    return call.as_output(bounds.forward(call))


def contraction_error_bound(
    subscripts: str, a: ArrayLike, b: ArrayLike, c: ArrayLike | None = None, **options: Any
) -> np.ndarray:
    """Returns how far a correct result may lie from each element of `oracle.contract`."""
    return bounds.forward(Contraction.build(subscripts, a, b, c, **options))


def rms_norm_error_bound(x: ArrayLike, gamma: ArrayLike, **options: Any) -> np.ndarray:
    """Returns how far a correct result may lie from each element of `oracle.rms_norm`."""
    call = NormCall.of_rms_norm(x, gamma, **options)
    return call.as_output(bounds.forward(call))


def group_norm_error_bound(
    x: ArrayLike, gamma: ArrayLike | None, beta: ArrayLike | None, **options: Any
) -> np.ndarray:
    """Returns how far a correct result may lie from each element of `oracle.group_norm`."""
    call = NormCall.of_group_norm(x, gamma, beta, **options)
    return call.as_output(bounds.forward(call))
