"""Searches for the tensor core, and the order of its terms, that give an output's bits."""

import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxconv.check.diagnosis.hypothesis import Cause
from jaxconv.check.expectation import Expectation
from jaxconv.oracle.rounding import round_to, widen
from jaxconv.oracle.tensor_cores.order import Factors, OrderedSums
from jaxconv.spec.accumulate.order import SumOrder, TapsName
from jaxconv.spec.accumulate.tensor_cores import FP8, GPUS, Unit, find_unit, read_as
from jaxconv.spec.numerics import unit_of, uses_tensor_cores

# Only an element that differs from the expected result tells units and orders apart.
_LEAST_ELEMENTS, _SCREENED, _MOST_ELEMENTS = 8, 4, 256
_MOST_PRODUCTS = 2**22
_MOST_WORK = 2**17  # In additions of one block, each of which takes some tens of microseconds.
_TERMS_PER_ADDITION = 256  # Sorting this many costs as much.
_SPLITS = (1, 2, 4, 8, 3, 16, 6, 5)


@dataclasses.dataclass(frozen=True)
class Match:
    """A tensor core and an order that give the output's bits on all of a sample.

    Attributes:
      operands: The format that the unit reads, which may be wider than the arrays' type.
      elements: The size of the sample. Each of its elements differs from the expected result.
    """

    gpu: str
    operands: str | None
    unit: Unit
    order: SumOrder
    elements: int

    @property
    def flags(self) -> str:
        """The flags of `verify` that ask for these bits."""
        flags = [f"--accumulate {self.gpu}"]
        if self.operands:
            flags.append(f"--operands {self.operands}")
        if self.unit.accumulator != "float32":
            flags.append(f"--accumulator {self.unit.accumulator}")
        fields = dataclasses.asdict(self.order).items()
        if own := [f"{k}={json.dumps(v)}" for k, v in fields if v != getattr(SumOrder(), k)]:
            flags.append(f"--order '{{{', '.join(own)}}}'")
        return " ".join(flags)

    def __str__(self) -> str:
        unit, order = self.unit, self.order
        name = self.operands or ("fp8" if unit.operands == FP8 else "/".join(unit.operands))
        parts = [
            f"the {name} unit of {' and '.join(unit.gpus)}, which adds blocks of {unit.block} "
            f"products and keeps {unit.kept_bits} bits",
            f"channel block {order.channel_block}",
            *([] if order.taps == "hopper" else [f"taps {order.taps} it"]),
            f"split-K {order.split_k}" if order.split_k > 1 else "no split-K",
        ]
        if order.interleave:
            parts[-1] += ", interleaved"
        if order.promote_every:
            parts.append(f"promoted to float32 every {order.promote_every} terms")
        return "; ".join(parts)


class Outcome(NamedTuple):
    """What a search found. `tried` counts the distinct orders, and is 0 if none could show."""

    match: Match | None
    tried: int

    def __str__(self) -> str:
        if self.match:
            return (
                f"Bitwise match, on {self.match.elements} elements that differ from the exact "
                f"result: {self.match}.\nTo check every bit, pass {self.match.flags} in place of "
                "--gpu."
            )
        if self.tried:
            return f"No bitwise match among {self.tried} usual units and orders."
        return (
            "No order was looked for: that needs results that differ from the exact ones, as "
            "float32 results of normal data do, and no norm or smooth activation."
        )


class _Candidate(NamedTuple):
    gpu: str
    unit: Unit
    widened_to: str | None = None


def _orders(has_taps: bool, is_fp8: bool) -> Iterator[SumOrder]:
    """Yields the usual orders, the commonest first."""
    taps: Sequence[TapsName] = ("hopper", "inside", "outside") if has_taps else ("hopper",)
    blocks = (32, 64, 16, 128, 1, 8, 4) if has_taps else (32, 64, 128, 16, 256)
    promotions = (None, 128, 32, 64, 256) if is_fp8 else (None,)
    for split, promotion, block, place in itertools.product(_SPLITS, promotions, blocks, taps):
        if split == 1 or promotion in (None, 128):
            for interleave in {False, split > 1}:
                yield SumOrder(block, place, split, interleave, promotion)


class _Sample:
    """Some elements of an output, with their terms."""

    def __init__(self, stated: Expectation, actual: np.ndarray, elements: np.ndarray) -> None:
        row, self._column = np.divmod(elements, actual.shape[1])
        used, self._row = np.unique(row, return_inverse=True)
        self._oracle = stated.problem.oracles([stated.chosen[used]])[0]
        self._actual, self._round_sum = widen(actual.flat[elements]), stated.numerics.round_sum
        terms = self._oracle.terms()
        self._shape, places = terms.places.shape, terms.places[self._row, self._column]
        factors = Factors.of(terms).at(*np.unravel_index(places, terms.shape))
        left, right = (round_to(each, "xf32") for each in (factors.left, factors.right))
        self.factors = dataclasses.replace(factors, left=left, right=right)

    def matches(self, found: np.ndarray) -> bool:
        """Returns whether the first elements have these sums."""
        sums, own = np.zeros(self._shape), (self._row[: len(found)], self._column[: len(found)])
        sums[own] = round_to(found, self._round_sum)
        return bool((widen(self._oracle.result(sums))[own] == self._actual[: len(found)]).all())


def _sample(stated: Expectation, actual: np.ndarray) -> _Sample | None:
    problem = stated.problem
    if not (problem.operand_names and problem.has_bitwise_epilogue):
        return None
    expected = widen(stated.expected)
    telling = np.flatnonzero((widen(actual) != expected) & np.isfinite(expected))
    count = np.clip(_MOST_PRODUCTS // problem.terms, _LEAST_ELEMENTS, _MOST_ELEMENTS)
    if len(telling) < _LEAST_ELEMENTS:
        return None
    return _Sample(stated, actual, np.random.default_rng(0).permutation(telling)[:count])


def _search(stated: Expectation, actual: np.ndarray, candidates: Sequence[_Candidate]) -> Outcome:
    if (sample := _sample(stated, actual)) is None:
        return Outcome(None, 0)
    factors, formats = sample.factors, stated.problem.unit_formats
    has_taps, seen, work = bool(max(factors.extents[:-1]) > 1), set(), 0
    trials = [
        (rank, candidate, order)
        for candidate in candidates
        for rank, order in enumerate(_orders(has_taps, candidate.unit.operands == FP8))
    ]
    # The first unit is the likeliest, but the others' commonest orders come before its rare ones.
    trials.sort(key=lambda trial: trial[0] * (1 if trial[1] == candidates[0] else 8))
    few = factors.at(np.arange(_SCREENED))
    for _, (gpu, unit, widened_to), order in trials:
        table, slices = factors.blocks(order, unit.block)
        work += len(factors.places) // _TERMS_PER_ADDITION
        if (key := (unit, hash(table.tobytes()), slices.tobytes())) not in seen:
            seen.add(key)
            work += table.shape[1]
            read = (widened_to, widened_to) if widened_to else formats
            sums = (OrderedSums(each, read)(unit, table, slices) for each in (few, factors))
            if all(map(sample.matches, sums)):
                return Outcome(
                    Match(gpu, widened_to, unit, order, factors.left.shape[1]), len(seen)
                )
        if work > _MOST_WORK:
            break
    return Outcome(None, len(seen))


def _candidates(gpus: Sequence[str], formats: Sequence[str], accumulator: str) -> list[_Candidate]:
    """Returns each distinct unit of these GPUs. A kernel may also widen fp8 to float16."""
    found: dict[Unit, _Candidate] = {}
    for gpu in gpus:
        for widened_to in (None, "float16") if read_as(formats)[0] in FP8 else (None,):
            read = (widened_to, widened_to) if widened_to else formats
            if unit := find_unit(gpu, read, accumulator):
                found.setdefault(unit, _Candidate(gpu, unit, widened_to))
    return list(found.values())


def _starting_with(gpu: str, stated: Expectation, unit: Unit) -> list[_Candidate]:
    return _candidates([gpu, *GPUS], stated.problem.unit_formats, unit.accumulator)


def search_as_told(stated: Expectation, actual: np.ndarray) -> Outcome:
    """Tries the declared GPU's unit, and then the others, in the usual orders."""
    case, unit = stated.problem.as_case(), stated.method.unit
    assert unit is not None
    return _search(stated, actual, _starting_with(case.definition()["gpu"], stated, unit))


def other_order(stated: Expectation, output: np.ndarray) -> Cause | None:
    """Recognises sums by another unit, or in another order, than an emulated GPU's."""
    numerics, problem = stated.numerics, stated.problem
    if not (problem.sums_products and uses_tensor_cores(numerics)):
        return None
    candidates = _starting_with(numerics.accumulate, stated, unit_of(numerics))
    match = _search(stated, problem.rows.gather(output, stated.chosen), candidates).match
    if match is None:
        return None
    return Cause("another order", f"the bits are those of {match}. That is {match.flags}")


def fp8_accumulation(stated: Expectation, actual: np.ndarray) -> Cause | None:
    """Recognises the fp8 tensor cores that keep too few bits for float32 sums."""
    formats = stated.problem.unit_formats
    if not formats or not {*formats} <= {*FP8} or not stated.method.keeps_exact_sums:
        return None
    narrow = [c for c in _candidates(GPUS[::-1], formats, "float32") if c.unit.result_bits < 23]
    kind = f"{narrow[0].unit.kept_bits}-bit fp8 accumulation"
    if match := _search(stated, actual, narrow).match:
        return Cause(kind, f"the bits are those of {match}. If that is meant, set gpu={match.gpu}")
    for gpu, unit, _ in narrow:
        if _has_only_its_bits(stated, actual, unit):
            told = Expectation(stated.problem.changed(gpu=gpu), stated.chosen, is_builtin=False)
            if told.compare(actual).failed_test is None:
                detail = f"no sum has more bits than that. If that is meant, set gpu={gpu}"
                return Cause(kind, detail)
    return None


def _has_only_its_bits(stated: Expectation, actual: np.ndarray, unit: Unit) -> bool:
    """Returns whether all results end at a unit's last bit, many use it, and exact ones go on."""

    def longer_than(values: np.ndarray, bits: int) -> int:
        fractions = np.frexp(widen(values)[np.isfinite(widen(values))])[0]
        return int((np.ldexp(fractions, bits + 1) % 1 != 0).sum())

    bits = unit.result_bits
    evidence = min(longer_than(stated.expected, bits), longer_than(actual, bits - 1))
    return evidence >= 4 * _LEAST_ELEMENTS and not longer_than(actual, bits)
