"""Faults that compute something else: another kernel, other padding, or a missing step."""

import itertools
from collections.abc import Iterator

import numpy as np

from jaxconv.check.diagnosis.hypothesis import Cause, Hypothesis
from jaxconv.check.problems import ConvProblem, Problem
from jaxconv.spec.geometry import PADDING_MODES, Axis


def hypotheses(problem: Problem) -> Iterator[Hypothesis]:
    yield from _missing_steps(problem)
    if isinstance(problem, ConvProblem):
        yield from _flips(problem)
    if type(problem) is ConvProblem:  # In the other kinds, `padding` means something else.
        yield from _paddings(problem)


def _missing_steps(problem: Problem) -> Iterator[Hypothesis]:
    for name in ("bias", "residual", "activation", "alpha", "beta"):
        if name in problem.config_keys() and not problem.is_default(name):
            default = problem.__dataclass_fields__[name].default
            detail = f"with {name}={default}" if type(default) is int else f"without the {name}"
            cause = Cause(f"{name} missing", f"y is the result {detail}")
            yield Hypothesis(cause, problem.changed(**{name: default}))


def _subsets(axes: list[int]) -> Iterator[tuple[int, ...]]:
    for count in range(len(axes), 0, -1):
        yield from itertools.combinations(axes, count)


def _named(chosen: tuple[int, ...], rank: int) -> str:
    return " and ".join("dhw"[-rank:][axis] for axis in chosen)


def _flips(problem: ConvProblem) -> Iterator[Hypothesis]:
    axes, w = problem.spec().geometry.axes, problem.arrays["w"]
    places = problem.spec().layout.weight_axes(w.ndim)
    for chosen in _subsets([i for i, axis in enumerate(axes) if axis.kernel > 1]):
        detail = f"the taps run backwards along {_named(chosen, len(axes))}"
        flipped = np.flip(w, tuple(places[i] for i in chosen))
        yield Hypothesis(Cause("flipped kernel", detail), problem.with_arrays({"w": flipped}))


def _other_sides(axis: Axis) -> list[tuple[int, int]]:
    """Returns the usual ways to misplace padding. Each keeps the output's size."""
    total = axis.low + axis.high
    lows = axis.high, 0, total, total // 2, total - total // 2, axis.low - 1, axis.low + 1
    return [(low, total - low) for low in lows]


def _paddings(problem: ConvProblem) -> Iterator[Hypothesis]:
    axes = problem.spec().geometry.axes
    stated = [(axis.low, axis.high) for axis in axes]
    subsets = list(_subsets([i for i, pair in enumerate(stated) if max(pair) > 0]))
    for chosen, mode in itertools.product(subsets, PADDING_MODES):
        if all(axes[i].mode != mode for i in chosen):
            modes = [mode if i in chosen else axis.mode for i, axis in enumerate(axes)]
            detail = f"the padding along {_named(chosen, len(axes))} is {mode!r}"
            yield Hypothesis(
                Cause("wrong padding mode", detail), problem.changed(padding_mode=modes)
            )
    others = [
        tuple(sides[i] if i in chosen else pair for i, pair in enumerate(stated))
        for chosen in subsets
        for sides in zip(*map(_other_sides, axes), strict=True)
    ]
    for padding in map(list, dict.fromkeys(others)):
        if padding != stated:
            detail = f"y is the result with padding={padding}, not {stated}"
            yield Hypothesis(Cause("wrong padding side", detail), problem.changed(padding=padding))
