"""Faults that round somewhere else, or in another way."""

import functools
from collections.abc import Iterator

import numpy as np

from jaxconv.check.diagnosis.hypothesis import Cause, Hypothesis
from jaxconv.check.problems import Problem
from jaxconv.oracle import rounding
from jaxconv.spec import formats


def hypotheses(problem: Problem) -> Iterator[Hypothesis]:
    yield from _of_the_sum(problem)
    yield from _truncations(problem)
    yield from _of_operands(problem)


def products_of(problem: Problem, chosen: np.ndarray) -> np.ndarray:
    """Returns the terms of each sum in these rows, as (row, column, tap, channel)."""
    terms = problem.oracles([chosen])[0].terms()
    products = terms.products()
    taps = 1 if products.shape[1] % terms.taps else terms.taps
    return products.reshape(*terms.places.shape, taps, -1)


def finish(problem: Problem, sums: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Returns these rows of the output, given their rounded sums."""
    return problem.oracles([chosen])[0].result(sums)


def narrower_than(name: str) -> list[str]:
    return [each for each in (*formats.HALF_DTYPES, "float32") if not formats.fits(name, each)]


def _of_the_sum(problem: Problem) -> Iterator[Hypothesis]:
    numerics = problem.spec().numerics
    addend = next((name for name in ("bias", "residual", "c") if name in problem.arrays), None)
    addend = addend if addend in problem.ARRAYS else None  # A gradient only reads them.
    if numerics.round_sum and addend:
        cause = Cause(
            f"{addend} added before a rounding",
            f"the sum is not rounded to {numerics.round_sum} before the {addend} is added",
        )
        yield Hypothesis(cause, problem.changed(round_sum=None))
        if formats.fits(numerics.round_sum, numerics.out_dtype):
            yield Hypothesis(
                cause, problem.changed(round_sum=None, round_result=numerics.round_sum)
            )
    elif numerics.round_sum:
        detail = f"the sum is not rounded to {numerics.round_sum}"
        yield Hypothesis(Cause("rounding missing", detail), problem.changed(round_sum=None))
    last = numerics.round_result or numerics.out_dtype
    for name in dict.fromkeys([last, *narrower_than(numerics.accumulator)]):
        if name != numerics.round_sum:
            kind = f"{addend} added after a rounding" if addend else "extra rounding"
            cause = Cause(kind, f"the sum is rounded to {name} first")
            yield Hypothesis(cause, problem.changed(round_sum=name))
            if name == numerics.round_result:
                yield Hypothesis(cause, problem.changed(round_sum=name, round_result=None))
    for name in narrower_than(last):
        if formats.fits(name, numerics.out_dtype):
            cause = Cause("extra rounding", f"the result is rounded to {name}")
            yield Hypothesis(cause, problem.changed(round_result=name))
        elif numerics.rounding == "nearest" and not numerics.round_result:
            cause = Cause("extra rounding", f"the result is rounded to {name}, and then to {last}")
            first = problem.changed(round_result=name, out_dtype="float32")
            yield Hypothesis(cause, problem, functools.partial(_stored_as, last, first))


def _stored_as(dtype: str, problem: Problem, chosen: np.ndarray) -> np.ndarray:
    return rounding.store(problem.oracles([chosen])[0].result(), dtype)


def _truncations(problem: Problem) -> Iterator[Hypothesis]:
    numerics = problem.spec().numerics
    if numerics.rounding == "nearest":
        last = numerics.round_result or numerics.out_dtype
        cause = Cause("truncation", f"the result is rounded to {last} toward zero, not to nearest")
        yield Hypothesis(cause, problem.changed(rounding="toward_zero"))
    if numerics.round_sum:

        def simulate(chosen: np.ndarray) -> np.ndarray:
            sums = problem.oracles([chosen])[0].terms().total()
            return finish(
                problem, rounding.round_to(sums, numerics.round_sum, "toward_zero"), chosen
            )

        detail = f"the sum is rounded to {numerics.round_sum} toward zero, not to nearest"
        yield Hypothesis(Cause("truncation", detail), problem, simulate)


def _of_operands(problem: Problem) -> Iterator[Hypothesis]:
    # tf32 and float16 differ only in range, so a type that the problem already has goes first.
    in_use = [problem.arrays[name].dtype.name for name in problem.operand_names]
    for name in sorted(
        ("tf32", *formats.HALF_DTYPES, "float32"), key=lambda n: n not in in_use or n == "float32"
    ):
        if all(formats.fits(dtype, name) for dtype in in_use):
            continue
        kind = "TF32 operands" if name == "tf32" else f"{name} operands"
        shown = "tf32, or else to float16" if name == "tf32" else name
        key = "allow_tf32" if name == "tf32" else f"operands={name}"
        cause = Cause(kind, f"they are rounded to {shown}. If that is meant, set {key}")
        if name == "tf32":
            *to_nearest, truncated = problem.with_tf32_operands()
            yield from (Hypothesis(cause, each) for each in to_nearest)
            detail = f"the operands are rounded to tf32 toward zero. If that is meant, set {key}"
            yield Hypothesis(Cause(kind, detail), truncated)
        else:
            yield Hypothesis(cause, problem.with_rounded_operands(name, "nearest"))
            cause = Cause("truncation", f"the operands are rounded to {name} toward zero")
            yield Hypothesis(cause, problem.with_rounded_operands(name, "toward_zero"))
    if any(problem.spec().numerics.operands) and "float64" not in in_use:
        cause = Cause("rounding missing", "the operands are not rounded")
        # A declared GPU may have no unit for the unrounded operands.
        no_gpu = {"gpu": None, "accumulator": None} if problem.method.unit else {}
        yield Hypothesis(cause, problem.changed(operands=None, **no_gpu))
