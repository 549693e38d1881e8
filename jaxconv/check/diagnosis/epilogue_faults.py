"""A bias that is added too often or from the wrong place, and a result at the wrong scale."""

from collections.abc import Iterator

import numpy as np

from jaxconv.check.diagnosis import implied_sums
from jaxconv.check.diagnosis.hypothesis import Cause
from jaxconv.check.diagnosis.implied_sums import ImpliedSums
from jaxconv.check.problems import ContractionProblem
from jaxconv.oracle.rounding import widen

_MOST_TIMES, _MOST_SHIFT = 256, 256
_STEP_BITS = 2
_TRUNCATION_REACH = 3  # A truncating adder may shrink a sum this many times as much as usual.


def _added_instead(bias: np.ndarray, channels: np.ndarray) -> Iterator[tuple[Cause, np.ndarray]]:
    """Yields what each fault adds to these channels. What lies outside the bias is NaN."""
    yield Cause("bias missing", "the wrong elements lack it", True), 0 * bias[channels]
    for times in range(2, _MOST_TIMES + 1):
        detail = f"it is added {times} times, as if by each part of a split sum"
        yield Cause("bias added twice", detail, True), times * bias[channels]
    for size in 2 ** np.arange((len(bias) - 1).bit_length()):
        detail = f"channel c gets bias[c % {size}], as if each tile started at channel 0"
        yield Cause("bias shifted", detail, True), bias[channels % size]
    padded = np.pad(bias, _MOST_SHIFT, constant_values=np.nan)
    for distance in range(1, min(len(bias), _MOST_SHIFT + 1)):
        for sign, shift in (("+", distance), ("-", -distance)):
            cause = Cause("bias shifted", f"channel c gets bias[c {sign} {distance}]", True)
            yield cause, padded[channels + shift + _MOST_SHIFT]


def of_bias(sample: ImpliedSums, low: np.ndarray, high: np.ndarray) -> Cause | None:
    problem = sample.stated.problem
    if not (problem.layer is problem or isinstance(problem, ContractionProblem)):
        return None
    if "bias" not in problem.arrays or (
        problem.has_scales and problem.arrays["bias"].dtype.kind in "iu"
    ):
        return None
    axis = (
        problem.bias_axis if isinstance(problem, ContractionProblem) else problem.rows.channel_axis
    )
    assert axis is not None
    channels = problem.rows.indices(sample.stated.chosen)[axis].flat[sample.places]
    bias = widen(problem.arrays["bias"]) / sample.alpha
    faults = list(_added_instead(bias, channels))
    best: tuple[float, Cause | None] = 0.0, None
    for cause, added in faults:
        change = added - bias[channels]
        if ((change < low) | (change > high)).any() or np.isnan(change).mean() > 0.5:
            continue
        bits = np.zeros(len(bias))  # The elements of a channel all repeat one fact.
        np.maximum.at(
            bits, channels, implied_sums.evidence(low, high, bias.std()) * ~np.isnan(change)
        )
        if bits.sum() > best[0]:
            best = bits.sum(), cause
    return best[1] if implied_sums.is_believable(best[0], len(faults)) else None


def of_scale(sample: ImpliedSums, low: np.ndarray, high: np.ndarray) -> Cause | None:
    sums = sample.stated.sums.flat[sample.places]
    for noun, values in (("sums", sums), ("results", sums + sample.addends)):
        least, most = np.sort([low / values, high / values], axis=0)
        least, most = np.nanmax(least), np.nanmin(most)
        if not least <= most or least <= -1 <= most:  # A scale of zero is a sum that is missing.
            continue
        change = (least + most) / 2 * values
        if abs(least + most) / 2 < _TRUNCATION_REACH * sample.stated.truncation_shrinkage:
            continue
        # Rounding errors also grow with the value, so only a change of many steps counts.
        bits = implied_sums.evidence(low, high, implied_sums.spread_of(change)) - _STEP_BITS
        bits = bits.clip(0)
        if implied_sums.is_believable(bits.sum() - bits.max(), 2):  # One element chose the scale.
            detail = f"the wrong {noun} are {1 + (least + most) / 2:.6g} times the right ones"
            return Cause("wrong scale", detail, is_local=True)
    return None
