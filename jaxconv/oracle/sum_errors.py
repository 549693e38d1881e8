"""The worst and the likely error of an oracle's sums, by any method that a kernel may declare."""

import math
from collections.abc import Iterator

import numpy as np

from jaxconv.oracle import epilogues, likely, winograd
from jaxconv.oracle.contraction import Contraction
from jaxconv.oracle.convolution import Convolution
from jaxconv.oracle.epilogues import Summing
from jaxconv.oracle.gradient import Gradient
from jaxconv.oracle.likely import Method, Moments, Spread
from jaxconv.oracle.propagation import sum_error, ulp
from jaxconv.oracle.rounding import least_normal, widen
from jaxconv.oracle.terms import Terms
from jaxconv.spec.accumulate.tensor_cores import Unit

_FFT_DEVIATIONS = 16  # An FFT has no useful worst case, so its bound is this many deviations.
_MOST_SPLITS = 256
_SCALE_ROUNDINGS = 6  # Two scales for each operand, the conversion and the product.


def worst(call: Summing, method: Method) -> np.ndarray:
    """Returns the most that each sum can be off."""
    terms, accumulator, workspace = call.terms(), call.spec.numerics.accumulator, method.workspace
    magnitude, scaling = terms.magnitude(), epilogues.scaling_of(call)
    if scaling and scaling.sums_integers:
        return sum_error(np.abs(terms.total()) + _start(call), _SCALE_ROUNDINGS, accumulator)
    error = sum_error(
        magnitude + (_start(call) if method.starts_from_bias else 0),
        terms.count + (_SCALE_ROUNDINGS if scaling else 0),
        accumulator,
    )
    if unit := method.unit:  # It is still a bound for a kernel that adds in float32.
        error = np.fmax(error, _worst_on_unit(magnitude + _start(call), terms, unit))
    if workspace:
        roundings = (1 + method.atomic_adds) * math.log1p(ulp(workspace))
        error += (magnitude + error) * math.expm1(roundings) + _underflow(terms, method)
    for magnitude, count, axes in _winograd_sums(call, terms, 1):
        own = sum_error(magnitude, count, accumulator)
        if workspace:
            own += sum_error(magnitude, winograd.ROUNDINGS_PER_AXIS * axes, workspace)
        error = np.fmax(error, own)
    if method.fft:
        error += _FFT_DEVIATIONS * spread(call, method)[1].rounding
    return error


@np.errstate(all="ignore")
def spread(call: Summing, method: Method) -> tuple[np.ndarray, Spread]:
    """Returns the sums, and the likely size of their errors."""
    terms, accumulator = call.terms(), call.spec.numerics.accumulator
    sums = likely.moments(terms)
    scaling, of_scales = epilogues.scaling_of(call), np.zeros(())
    if scaling:
        of_scales = ulp(accumulator) * (np.abs(sums.total) + _start(call))
    if scaling and scaling.sums_integers:
        return sums.total, Spread(of_scales, np.zeros(sums.total.shape))
    sums = sums._replace(partial=sums.partial + _start(call) ** 2)
    ways: list[tuple[Moments, int, int]] = [(sums, terms.count, method.atomic_adds)]
    for squares, count, axes in _winograd_sums(call, terms, 2):
        ways.append((likely.transformed(sums, squares), count, axes * winograd.ROUNDINGS_PER_AXIS))
    if method.fft:
        largest, length = _fft_input(call)
        squares, roundings = likely.fft_squares(terms, largest), likely.fft_roundings(length)
        ways.append((likely.transformed(sums, squares), terms.count + roundings, roundings))
    rounding = truncation = np.zeros(sums.total.shape)
    for each, count, narrow_roundings in ways:
        own = likely.of_additions(each, count, accumulator)
        if method.unit:  # Its truncation is known, and need not be measured.
            known = np.fmax(own.rounding, likely.of_unit(each, terms, method.unit))
            own = Spread(known, np.zeros(known.shape))
        if method.workspace:
            narrow = likely.of_workspace(each, method.workspace, narrow_roundings)
            own = own._replace(rounding=np.hypot(own.rounding, narrow) + _underflow(terms, method))
        rounding, truncation = np.fmax(rounding, own.rounding), np.fmax(truncation, own.truncation)
    flushed = 2 * terms.count * least_normal(accumulator)
    return sums.total, Spread(rounding + of_scales + flushed, truncation)


def _worst_on_unit(magnitude: np.ndarray, terms: Terms, unit: Unit) -> np.ndarray:
    """Returns the error if each term, and each block's accumulator and sum, loses a whole step."""
    step, last_bit = 2.0**-unit.kept_bits, 2.0**-unit.result_bits
    growth = terms.count * math.log1p(step)
    growth += likely.blocks_of(terms, unit) * math.log1p(step + last_bit)
    underflow = terms.count * ulp(unit.accumulator) * least_normal(unit.accumulator)
    return magnitude * math.expm1(min(growth, 100)) + underflow


def _start(call: Summing) -> np.ndarray:
    """Returns the size of the bias and other addends, from which a kernel may start its sums."""
    size = sum(map(np.abs, epilogues.addends(call)), np.zeros(()))
    return size / (abs(call.alpha) or 1) if isinstance(call, Contraction) else size


def _underflow(terms: Terms, method: Method) -> float:
    """Returns the error of partial sums that are subnormal in the workspace."""
    assert method.workspace is not None
    splits = min(terms.count, max(method.atomic_adds, _MOST_SPLITS))
    return splits * ulp(method.workspace) * least_normal(method.workspace)


def _winograd_sums(
    call: Summing, terms: Terms, power: int
) -> Iterator[tuple[np.ndarray, int, int]]:
    """Yields, for each allowed transform, the sums of abs(term)**power, its roundings and axes."""
    if isinstance(call, Convolution):
        for axes in winograd.axis_counts(call.spec):
            count = winograd.roundings(terms.count, axes, sums_taps=True)
            yield winograd.magnitudes(call, axes, power), count, axes
    elif isinstance(call, Gradient) and isinstance(call.call, Convolution):
        for axes in winograd.axis_counts(call.call.spec) if call.name in ("x", "w") else ():
            whole = winograd.gradient_magnitudes(call.call, call.upstream.magnitude, axes, power)
            count = winograd.roundings(terms.count, axes, sums_taps=call.name == "x")
            yield whole[call.name].flat[call.elements], count, axes


def _fft_input(call: Summing) -> tuple[float, int]:
    """Returns the largest value of the sums' left factor, and the length of the transforms."""
    layer = call.call if isinstance(call, Gradient) else call
    assert isinstance(layer, Convolution)
    left = call.upstream.value if isinstance(call, Gradient) and call.name != "w" else layer.x
    length = math.prod(axis.padded for axis in layer.spec.geometry.axes)
    return float(np.abs(widen(left)).max()), length
