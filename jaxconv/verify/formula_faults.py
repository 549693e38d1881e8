"""Faults that compute something else: another kernel, other padding, or a missing step."""

import itertools
from collections.abc import Iterator

import numpy as np

from jaxconv.spec.geometry import PADDING_MODES, Axis
from jaxconv.verify.hypothesis import Cause, Hypothesis
from jaxconv.verify.subject import ConvSubject, Subject


def hypotheses(subject: Subject) -> Iterator[Hypothesis]:
    yield from _missing_steps(subject)
    if isinstance(subject, ConvSubject):
        yield from _flips(subject)
        yield from _paddings(subject)


def _missing_steps(subject: Subject) -> Iterator[Hypothesis]:
    for name in ("bias", "residual"):
        if name in subject.arrays:
            cause = Cause(f"{name} missing", f"y is the result without the {name}")
            yield Hypothesis(cause, subject.changed(None, **{name: None}))
    for name, neutral in (("activation", None), ("alpha", 1), ("beta", 0)):
        if subject.options.get(name, neutral) != neutral:
            cause = Cause(f"{name} missing", f"y is the result with {name}={neutral}")
            yield Hypothesis(cause, subject.changed(None, **{name: neutral}))


def _subsets(axes: list[int]) -> Iterator[tuple[int, ...]]:
    for count in range(len(axes), 0, -1):
        yield from itertools.combinations(axes, count)


def _named(chosen: tuple[int, ...], rank: int) -> str:
    return " and ".join("dhw"[-rank:][axis] for axis in chosen)


def _flips(subject: ConvSubject) -> Iterator[Hypothesis]:
    axes, w = subject.spec.geometry.axes, subject.arrays["w"]
    places = subject.spec.layout.weight_axes(w.ndim)
    for chosen in _subsets([i for i, axis in enumerate(axes) if axis.kernel > 1]):
        detail = f"the taps run backwards along {_named(chosen, len(axes))}"
        flipped = np.flip(w, tuple(places[i] for i in chosen))
        yield Hypothesis(Cause("flipped kernel", detail), subject.changed(w=flipped))


def _other_sides(axis: Axis) -> list[tuple[int, int]]:
    """The usual ways to misplace padding. Each keeps the output's size."""
    total = axis.low + axis.high
    lows = axis.high, 0, total, total // 2, total - total // 2, axis.low - 1, axis.low + 1
    return [(low, total - low) for low in lows]


def _paddings(subject: ConvSubject) -> Iterator[Hypothesis]:
    axes = subject.spec.geometry.axes
    stated = [(axis.low, axis.high) for axis in axes]
    subsets = list(_subsets([i for i, pair in enumerate(stated) if max(pair) > 0]))
    for chosen, mode in itertools.product(subsets, PADDING_MODES):
        if all(axes[i].mode != mode for i in chosen):
            modes = [mode if i in chosen else axis.mode for i, axis in enumerate(axes)]
            detail = f"the padding along {_named(chosen, len(axes))} is {mode!r}"
            yield Hypothesis(
                Cause("wrong padding mode", detail), subject.changed(padding_mode=modes)
            )
    others = [
        tuple(sides[i] if i in chosen else pair for i, pair in enumerate(stated))
        for chosen in subsets
        for sides in zip(*map(_other_sides, axes), strict=True)
    ]
    for padding in map(list, dict.fromkeys(others)):
        if padding != stated:
            detail = f"y is the result with padding={padding}, not {stated}"
            yield Hypothesis(Cause("wrong padding side", detail), subject.changed(padding=padding))
