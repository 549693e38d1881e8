"""Sums in too narrow an accumulator. Their bits depend on the order, so common ones are tried."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from jaxconv.check.diagnosis.hypothesis import Cause, Hypothesis
from jaxconv.check.diagnosis.rounding_faults import finish, narrower_than, products_of
from jaxconv.check.problems import Problem
from jaxconv.oracle import rounding
from jaxconv.oracle.propagation import ulp
from jaxconv.spec import formats

_LEAST_EVIDENCE = 16
_MOST_ROUNDINGS = 2**16
_FAR_LARGER = 64  # n roundings give a mean error of about a tenth of sqrt(n) ULPs.


def _kind(dtype: str) -> str:
    return "half-precision accumulator" if dtype in formats.HALF_DTYPES else f"{dtype} accumulator"


@np.errstate(all="ignore")
def _running_sum(
    terms: np.ndarray, block: int, dtype: str, fused: bool, start: np.ndarray | float
) -> np.ndarray:
    """Adds (term, ...) in blocks, each of which is summed exactly, as a tensor core nearly does."""
    if block > 1:
        terms = np.add.reduceat(terms, np.arange(0, len(terms), block))
    total = np.asarray(start).astype(dtype)
    for part in terms if fused else terms.astype(dtype).astype(float):
        total = (total + part).astype(dtype)
    return total.astype(float)


def hypotheses(problem: Problem, misfit: float) -> Iterator[Hypothesis]:
    """Yields those whose error could be about this mean relative one."""
    taps, channels = products_of(problem, np.zeros(1, int)).shape[2:]

    @functools.lru_cache(maxsize=1)
    def in_order(chosen: tuple[int, ...], run: int) -> np.ndarray:
        """Returns the terms by block of `run` channels, then by tap, then by channel."""
        products = products_of(problem, np.array(chosen)).transpose(2, 3, 0, 1)
        runs = (products[:, first : first + run] for first in range(0, channels, run))
        return np.concatenate([each.reshape(-1, *products.shape[2:]) for each in runs])

    def simulate(
        run: int, block: int, dtype: str, fused: bool, bias_first: bool, chosen: np.ndarray
    ) -> np.ndarray:
        start = rounding.widen(problem.arrays["bias"]) if bias_first else 0.0
        sums = _running_sum(in_order(tuple(chosen), run), block, dtype, fused, start)
        sums = rounding.round_to(sums, problem.spec().numerics.round_sum) - start
        return finish(problem, sums, chosen)

    runs = (1, channels, 32, 64) if taps > 1 else (1,)  # With one tap, all give the same order.
    for run in dict.fromkeys(min(each, channels) for each in runs):
        blocks = dict.fromkeys((1, 4, 8, 16, 32, 64, 128, taps if run == 1 else run))
        for block, dtype, fused, bias_first in itertools.product(
            (block for block in blocks if block < channels * taps),
            narrower_than(problem.spec().numerics.accumulator),
            (False, True),
            (False, True) if problem.layer is problem and "bias" in problem.arrays else (False,),
        ):
            roundings = channels * taps / block
            if roundings > _MOST_ROUNDINGS or ulp(dtype) * roundings**0.5 > _FAR_LARGER * misfit:
                continue
            steps = "each term" if block == 1 else f"every {block} terms"
            yield Hypothesis(
                Cause(_kind(dtype), f"the running sum is rounded to {dtype} after {steps}"),
                problem,
                functools.partial(simulate, run, block, dtype, fused, bias_first),
            )


@np.errstate(all="ignore")
def in_any_order(problem: Problem, actual: np.ndarray, chosen: np.ndarray) -> Cause | None:
    """Recognises a wide output whose sums are all half-precision values, with errors to match."""
    actual, numerics = rounding.widen(actual), problem.spec().numerics

    def finished(sums: np.ndarray) -> np.ndarray:
        return rounding.widen(finish(problem, sums, chosen))

    offset = finished(np.zeros_like(actual))
    sums = (actual - offset) / (finished(np.full_like(actual, 2.0**30)) - offset) * 2.0**30
    slack = 2.0**-21 * (np.abs(actual) + np.abs(offset))

    def is_narrow(sums: np.ndarray, values: np.ndarray, dtype: str) -> np.ndarray:
        return np.abs(finished(rounding.round_to(sums, dtype)) - values) <= slack

    terms = products_of(problem, chosen).reshape(*actual.shape, -1).transpose(2, 0, 1)
    true = rounding.round_to(terms.sum(axis=0), numerics.round_sum)
    for dtype in reversed(formats.HALF_DTYPES):  # bfloat16 values would pass for float16 ones.
        if ulp(numerics.round_result or numerics.out_dtype) >= ulp(dtype):
            continue
        evidence = (~is_narrow(true, finished(true), dtype)).sum()
        if evidence >= _LEAST_EVIDENCE and is_narrow(sums, actual, dtype).all():
            error, least, loop = (
                np.abs(each - true).mean()
                for each in (
                    sums,
                    rounding.round_to(true, dtype),
                    _running_sum(terms, 1, dtype, False, 0),
                )
            )
            if 1.2 * least < error < 2 * loop:
                detail = f"every sum is a {dtype} value, with the error of many such roundings"
                return Cause(_kind(dtype), detail)
    return None
