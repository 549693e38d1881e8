"""Carries the error of the sums through all that follows them, for each kind of oracle."""

import numpy as np

from jaxconv.oracle import propagation
from jaxconv.oracle.contraction import Contraction
from jaxconv.oracle.convolution import Convolution
from jaxconv.oracle.gradient import Gradient
from jaxconv.oracle.norm import NormCall
from jaxconv.oracle.propagation import Bounded, after_rounding, sum_error, ulp
from jaxconv.oracle.quantization.scaling import Scaling
from jaxconv.oracle.rounding import round_to, widen

type Summing = Convolution | Contraction | Gradient
type Oracle = Summing | NormCall

_REQUANTIZING_ULPS = 2


def shape_of(call: Oracle) -> tuple[int, ...]:
    """Returns the shape of `call.result()`."""
    if isinstance(call, Convolution):
        return len(call.positions), call.w.shape[-1]
    if isinstance(call, Contraction):
        return call.out_shape
    return (call.elements if isinstance(call, Gradient) else call.x).shape


def scaling_of(call: Oracle) -> Scaling | None:
    return call.scaling if isinstance(call, Convolution | Contraction) else None


def requantized_range(call: Oracle, y: Bounded) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns the least and the greatest value of each result, if it is requantised."""
    if not (isinstance(call, Convolution | Contraction) and call.scaling):
        return None
    scaling, index, rounding = call.scaling, call.flat_index, call.spec.numerics.rounding
    if scaling.output is None or scaling.output.given is None:
        return None
    steps, error = (scaling.steps(each, index) for each in (y.value, y.error))
    # A kernel may multiply by a reciprocal, or add the zero point before it rounds.
    error = error + _REQUANTIZING_ULPS * ulp(y.dtype) * (
        np.abs(steps) + 255 * scaling.output.recipe.is_integer
    )
    if rounding == "stochastic":  # It gives one of the two neighbours.
        recipe, rounding = scaling.output.recipe, "nearest"
        error = error + 0.5 if recipe.is_integer else after_rounding(error, steps, recipe.format)
    low, high = (
        scaling.requantized(steps + side * error, index, None, rounding) for side in (-1, 1)
    )
    return widen(low), widen(high)


def addends(call: Oracle) -> list[np.ndarray]:
    """Returns what is added to the sums, or in a contraction to alpha times the sums."""
    return call.addends() if isinstance(call, Convolution | Contraction) else []


def with_addends(call: Oracle, sums: Bounded) -> Bounded:
    value, error, wide = sums.value, sums.error, sums.dtype
    if isinstance(call, Convolution | Contraction) and call.spec.numerics.is_portable:
        return Bounded(call.with_addends(value), error, wide)
    if isinstance(call, Contraction):  # Its products may round too, and be added in any order.
        parts, error = [call.alpha * value, *call.addends()], abs(call.alpha) * error
        error = error + sum_error(sum(map(np.abs, parts), error), max(len(parts), 2), wide)
        return Bounded(sum(parts[1:], parts[0]), error, wide)
    for addend in addends(call):
        added = Bounded(value + addend, after_rounding(error, value + addend, wide), wide)
        added = added.rounded_to(call.spec.numerics.round_adds)
        value, error = added.value, added.error
    return Bounded(value, error + (call.inherited_error if isinstance(call, Gradient) else 0), wide)


def before_store(call: Oracle, sums: Bounded) -> Bounded:
    """Returns the result before its last rounding, from the rounded sums or a norm's input."""
    z = with_addends(call, sums)
    if isinstance(call, Gradient):
        return z
    norm = None if isinstance(call, Contraction) else call.norm
    return propagation.norm_and_activation(z, norm, call.activation)


@np.errstate(all="ignore")
def stored_range(
    call: Oracle, sums: np.ndarray, error: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the least and the greatest stored result, if the sums are within `error` of these.

    Rounding keeps order, so both ends are rounded as the result is, and no ULP is added.
    """
    numerics, both_parts = call.spec.numerics, 1 + 1j if np.iscomplexobj(sums) else 1
    if numerics.round_sum:
        low, high = (round_to(sums + side * error, numerics.round_sum) for side in (-1, 1))
        sums, error = (low + high) / 2, (high - low) / 2
    y = before_store(call, Bounded(sums, error, call.spec.epilogue_dtype))
    if requantized := requantized_range(call, y):
        return requantized
    target, rounding, error = (
        numerics.round_result or numerics.out_dtype,
        numerics.rounding,
        y.error,
    )
    if rounding == "stochastic":  # It gives one of the two neighbours.
        rounding, error = "nearest", after_rounding(error, y.value, target)
    low, high = (
        round_to(y.value + side * both_parts * error, target, rounding, numerics.saturate)
        for side in (-1, 1)
    )
    return low, high
