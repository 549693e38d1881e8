"""Faults that compute something else: other taps, other inputs, or a missing step."""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from jaxconv.check import orders
from jaxconv.check.diagnosis.hypothesis import Cause, Hypothesis
from jaxconv.check.problems import CausalProblem, ConvProblem, Problem
from jaxconv.spec import formats
from jaxconv.spec.activation import ACTIVATIONS
from jaxconv.spec.geometry import PADDING_MODES, Axis

_NEXT = {"n": "batch item", "c": "channel"}


def of_layer(problem: Problem, y: np.ndarray) -> Iterator[Hypothesis]:
    if (layer := problem.layer) is None:
        return
    yield from _flips(problem, y)
    yield from _first_groups(problem)
    if "history" in problem.arrays:
        forgotten = problem.with_arrays({"history": np.zeros_like(problem.arrays["history"])})
        yield Hypothesis(Cause("history ignored", "the chunk starts from zeros"), forgotten)
    # In the other kinds, `padding` means something else.
    if not (layer.spec().is_transposed or isinstance(layer, CausalProblem)):
        yield from _paddings(problem)
        yield from _ignored_steps(problem)
        if isinstance(problem, ConvProblem):
            yield from _halos(problem)


def of_epilogue(problem: Problem) -> Iterator[Hypothesis]:
    if "activation" not in problem.config_keys():
        return
    for name in ("bias", "residual", "activation", "alpha", "beta"):
        default = getattr(type(problem), name, None)
        if name in problem.config_keys() and getattr(problem, name) not in (default, None):
            detail = f"with {name}={default}" if type(default) is int else f"without the {name}"
            cause = Cause(f"{name} missing", f"y is the result {detail}")
            yield Hypothesis(cause, problem.changed(**{name: default}))
    has_activation = getattr(problem, "activation", None) not in (None, "none")
    if has_activation and problem.spec().epilogue_dtype in formats.FORMATS:
        for name in ACTIVATIONS:
            cause = Cause("wrong activation", f"y is the result with activation={name!r}")
            yield Hypothesis(cause, problem.changed(activation=name))


def _subsets[T](items: list[T]) -> Iterator[tuple[T, ...]]:
    for count in range(len(items), 0, -1):
        yield from itertools.combinations(items, count)


def _named(chosen: tuple[int, ...], rank: int) -> str:
    return " and ".join("dhw"[-rank:][axis] for axis in chosen)


def _flips(problem: Problem, y: np.ndarray) -> Iterator[Hypothesis]:
    axes, spatial = problem.layer.spec().geometry.axes, "dhw"[-problem.layer.spec().geometry.rank :]
    is_output = "o" in problem.layout_orders.get("y", "")  # It is a gradient of the weights.
    if not (is_output or "w" in problem.arrays):
        return
    for chosen in _subsets([i for i, axis in enumerate(axes) if axis.kernel > 1]):
        cause = Cause("flipped kernel", f"the taps run backwards along {_named(chosen, len(axes))}")
        places = tuple(problem.layout_orders["w"].index(spatial[i]) for i in chosen)
        if is_output:
            yield Hypothesis(cause, problem, output=np.flip(y, places))
        else:
            yield Hypothesis(
                cause, problem.with_arrays({"w": np.flip(problem.arrays["w"], places)})
            )


def _first_groups(problem: Problem) -> Iterator[Hypothesis]:
    """Yields operands in which every group reads the first group's channels."""
    groups, changed = problem.layer.groups, {}
    for name in problem.operand_names if groups > 1 else ():
        order = problem.layout_orders[name]
        axis = order.index("c") if "c" in order else 0 if order[0] in "io" else -1
        first = np.split(problem.arrays[name], groups, axis)[0]
        changed[name] = np.concatenate([first] * groups, axis)
    for names in _subsets(list(changed)):
        detail = f"every group reads the first group's {' and '.join(names)}"
        other = problem.with_arrays({name: changed[name] for name in names})
        yield Hypothesis(Cause("group offset ignored", detail), other)


def _ignored_steps(problem: Problem) -> Iterator[Hypothesis]:
    axes = problem.layer.spec().geometry.axes
    for key in ("dilation", "stride"):
        for chosen in _subsets([i for i, axis in enumerate(axes) if getattr(axis, key) > 1]):
            others = [
                dataclasses.replace(a, **{key: 1}) if i in chosen else a for i, a in enumerate(axes)
            ]
            # The high side is cropped, so that the output keeps its size.
            padding = [
                (axis.low, other.window(axis.out).size - axis.size - axis.low)
                for axis, other in zip(axes, others, strict=True)
            ]
            steps = [getattr(each, key) for each in others]
            cause = Cause(f"{key} ignored", f"it is 1 along {_named(chosen, len(axes))}")
            yield Hypothesis(cause, problem.changed(padding=padding, **{key: steps}))


def _halos(problem: ConvProblem) -> Iterator[Hypothesis]:
    """Yields kernels that do not test an index, and so read the next part of x as padding."""
    axes, x = problem.spec().geometry.axes, problem.arrays["x"]
    spatial, logical = "dhw"[-len(axes) :], problem.layout_orders["x"]
    padded = [i for i, axis in enumerate(axes) if axis.is_padded]
    if any(min(a.low, a.high) < 0 or a.mode != "zeros" for a in axes):
        return
    if problem.has_scales or x.dtype.name not in formats.FLOAT_DTYPES:  # They have no NaN to spare.
        return
    for order in dict.fromkeys((problem.orders["x"], f"n{spatial}c")):
        memory = orders.moved(x, logical, order)
        for chosen, side in itertools.product(_subsets(padded), ("", "low ", "high ")):
            extra = {
                spatial[i]: (axes[i].low * (side != "high "), axes[i].high * (side != "low "))
                for i in chosen
            }
            if not all(map(any, extra.values())):
                continue
            widened = _read_unchecked(memory, [extra.get(axis, (0, 0)) for axis in order])
            amounts = [extra.get(axis, (0, 0)) for axis in spatial]
            other = problem.changed(
                size=[a.size + sum(each) for a, each in zip(axes, amounts, strict=True)],
                padding=[
                    (a.low - lo, a.high - hi) for a, (lo, hi) in zip(axes, amounts, strict=True)
                ],
            ).with_arrays({"x": orders.moved(widened, order, logical)})
            outer = order[max(map(order.index, extra)) - 1]
            cause = Cause(
                f"halo from the next {_NEXT.get(outer, 'row')}",
                f"the {side}padding along {_named(chosen, len(axes))} is read from x, not set to 0",
            )
            yield Hypothesis(cause, other, reads_unknown=True)


def _read_unchecked(array: np.ndarray, amounts: list[tuple[int, int]]) -> np.ndarray:
    """Returns a row-major array as indices past its edges would read it. Outside it is NaN."""
    steps = np.cumprod([1, *array.shape[:0:-1]])[::-1]
    flat = np.pad(array.ravel(), steps @ np.array(amounts), constant_values=np.nan)
    shape = np.add(array.shape, np.sum(amounts, axis=1))
    return np.ndarray(tuple(shape), flat.dtype, flat.view(np.uint8).data, 0, steps * flat.itemsize)


def _other_sides(axis: Axis) -> list[tuple[int, int]]:
    """Returns the usual ways to misplace padding. Each keeps the output's size."""
    total = axis.low + axis.high
    lows = axis.high, 0, total, total // 2, total - total // 2, axis.low - 1, axis.low + 1
    return [(low, total - low) for low in lows]


def _paddings(problem: Problem) -> Iterator[Hypothesis]:
    axes = problem.layer.spec().geometry.axes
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
