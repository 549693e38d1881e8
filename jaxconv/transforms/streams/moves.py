"""Equations that move steps along the time axis: slices, padding, joins, reshapes and repeats."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxconv.numerics.arithmetic import Arrays
from jaxconv.transforms.streams import pointwise
from jaxconv.transforms.streams.equation import (
    MIXES_TIME,
    Equation,
    NotStreamableError,
    Operand,
    is_from_short_trace,
)
from jaxconv.transforms.streams.graph import Edge, Kind, Node, Reach, Signal, Value
from jaxconv.transforms.streams.resizing import DependsOnLengthError
from jaxconv.transforms.streams.run import Run
from jaxconv.xla import storage


def with_entry[T](values: Sequence[T], index: int, value: T) -> tuple[T, ...]:
    return (*values[:index], value, *values[index + 1 :])


def only_signal(equation: Equation) -> Signal:
    """Returns the first operand's node, if that is the one with a time axis."""
    source = equation.operands[0].node
    if not isinstance(source, Signal):
        raise NotStreamableError("it makes an array as long as the whole signal")
    return source


def view_of(source: Signal, **fields: Any) -> Signal:
    """Returns a signal with the type and the length of another."""
    names = ("type", "axis", "rate", "extra", "folds")
    return Signal(kind=Kind.VIEW, **{name: getattr(source, name) for name in names} | fields)


def filled(source: Signal, reach: Reach, fill: Value | None = None) -> Signal:
    """Returns the signal with `fill`, or zeros, wherever a reader with this reach is outside it."""

    def compute(run: Run, start: int, stop: int) -> Arrays:
        value = jnp.zeros((), source.type.dtype) if fill is None else jnp.asarray(run.value(fill))
        end = max(min(stop, run.end(source)), start) if run.is_last else stop
        array = run.window(source, start, end)
        if end < stop:
            array = source.join(array, jnp.full_like(source.zeros(stop - end), value))
        is_zero = fill is None and run.starts_with_zeros(source)
        if reach.first(0) < 0 and run.count_before(0, start, stop) and not is_zero:
            array = source.where(run.indices(source, range(start, stop), 0) < 0, value, array)
        return [array]

    values = () if fill is None else (fill,)
    return view_of(source, compute=compute, reads=((source, Reach()),), values=values)


def _joined_values(values: Sequence[Any], source: Signal) -> Value:
    return Value(
        type=source.type,
        compute=lambda run: [source.join(source.zeros(0), *map(run.value, values))],
        values=tuple(values),
        needs_end=any(each.needs_end for each in values),
    )


def joined(before: Sequence[Node], source: Signal, after: Sequence[Node]) -> Signal:
    """Returns the signal with values before and after it."""
    low, high = (sum(each.type.shape[source.axis] for each in some) for some in (before, after))
    prefix, suffix = _joined_values(before, source), _joined_values(after, source)
    if prefix.needs_end:
        raise NotStreamableError("it needs the end of the signal before its beginning")

    def compute(run: Run, start: int, stop: int) -> Arrays:
        end = run.end(source) + low if run.is_last else stop
        array = run.window(source, start - low, min(stop, end) - low)
        if end < stop:
            array = source.join(
                array, source.cut(run.value(suffix), max(start - end, 0), stop - end)
            )
        if not (low and (count := run.count_before(low, start, stop))):
            return [array]
        indices = run.indices(source, range(start, start + count), low)
        first = source.take(run.value(prefix), indices)
        first = source.where(indices < low, first, source.cut(array, 0, count))
        return [source.join(first, source.cut(array, count, stop - start))]

    shape = with_entry(source.type.shape, source.axis, source.type.shape[source.axis] + low + high)
    return view_of(
        source,
        type=source.type.update(shape=shape),
        extra=source.extra + low + high,
        compute=compute,
        reads=((source, Reach(low=low)),),
        values=(prefix,),
        later=(suffix,),
    )


def concatenate(equation: Equation) -> list[Node]:
    nodes = equation.nodes
    places = [i for i in range(len(nodes)) if pointwise.mixes_time(equation, i)]
    if not places:
        return pointwise.nodes(equation)
    if len(places) > 1:
        raise NotStreamableError("it puts one whole signal after another")
    source: Any = nodes[places[0]]
    equation.check_windows(source, Reach())
    return [joined(nodes[: places[0]], source, nodes[places[0] + 1 :])]


def pad(equation: Equation) -> list[Node]:
    source, fill = only_signal(equation), equation.operands[1].node
    config = equation.same(lambda each: each.params["padding_config"])
    low, high, interior = config[source.axis]
    if not (low or high or interior):
        return pointwise.nodes(equation)
    assert isinstance(fill, Value)
    reach = Reach(low=low, spacing=interior + 1)
    equation.check_windows(source, reach)
    padded = filled(source, reach, fill)

    def compute(run: Run, start: int, stop: int) -> Arrays:
        first, count = reach.first(start), reach.stop(stop) - reach.first(start)
        ends = reach.padding(first, count, start, stop) if count else (stop - start, 0)
        own = with_entry(config, source.axis, (*ends, interior))
        array = run.window(padded, first, first + count)
        if not any(map(any, own)):
            return [array]
        return equation.bind(array, run.value(fill), padding_config=own)

    return equation.signals(Kind.VIEW, compute=compute, reads=((padded, reach),), values=(fill,))


def slice_(equation: Equation) -> list[Node]:
    source, params = only_signal(equation), equation.params
    axis, strides = source.axis, params["strides"] or (1,) * source.type.ndim

    def ends(each: JaxprEqn) -> list[int]:
        size = each.invars[0].aval.shape[axis]  # type: ignore[attr-defined]
        start, stop = (int(each.params[name][axis]) for name in ("start_indices", "limit_indices"))
        return [start, stop, start - size, stop - size]

    first, second = map(ends, equation.pair)
    start, stop, from_end, to_end = (
        a if a == b else None for a, b in zip(first, second, strict=True)
    )
    names = ("start_indices", "limit_indices")
    equation.same(lambda each: [with_entry(each.params[name], axis, 0) for name in names])
    if (start, to_end, strides[axis]) == (0, 0, 1):
        return pointwise.nodes(equation)

    def sliced(array: jax.Array) -> Arrays:
        starts = with_entry(params["start_indices"], axis, 0)
        stops = with_entry(params["limit_indices"], axis, array.shape[axis])
        if (stops, max(starts), max(strides)) == (array.shape, 0, 1):
            return [array]
        return equation.bind(array, start_indices=starts, limit_indices=stops)

    for limits, needs_end in (((start, stop), False), ((from_end, to_end), True)):
        if limits[0] is not None and limits[1] is not None:
            equation.check_windows(source, Reach())
            common: dict[str, Any] = {"type": equation.result_types[0], "needs_end": needs_end}
            edge = Edge(reads=((source, Reach()),), start=limits[0], stop=limits[1], **common)
            return [
                Value(compute=lambda run, e=edge: sliced(run.value(e)), values=(edge,), **common)
            ]
    reach = Reach(low=-(start or 0), stride=strides[axis])
    equation.check_windows(source, reach)
    if start is None or to_end is None:
        raise DependsOnLengthError

    def compute(run: Run, start: int, stop: int) -> Arrays:
        return sliced(run.window(source, reach.first(start), reach.stop(stop)))

    return equation.signals(Kind.VIEW, compute=compute, reads=((source, reach),))


def split(equation: Equation) -> Sequence[Node | Operand]:
    if not pointwise.mixes_time(equation, 0):
        return pointwise.checked(equation)

    def as_slices(trace: int, x: jax.Array) -> Arrays:
        params = equation.pair[trace].params
        ends = itertools.pairwise(itertools.accumulate(map(int, params["sizes"]), initial=0))
        return [lax.slice_in_dim(x, *each, axis=params["axis"]) for each in ends]

    return equation.as_function(as_slices)


def dynamic_slice(equation: Equation) -> Sequence[Node | Operand]:
    if not pointwise.mixes_time(equation, 0):
        return pointwise.checked(equation)
    starts = np.transpose([equation.concrete(i) for i in range(1, len(equation.operands))])

    def as_slice(trace: int, x: jax.Array) -> jax.Array:
        sizes = np.array(equation.pair[trace].params["slice_sizes"])
        first = np.clip(starts[trace], 0, x.shape - sizes)
        return lax.slice(x, first.tolist(), (first + sizes).tolist())

    return equation.as_function(as_slice, 1)


def reshape(equation: Equation) -> Sequence[Node | Operand]:
    source, sizes = only_signal(equation), equation.sizes()
    if (order := equation.params["dimensions"]) is not None:
        shapes = [each.params["new_sizes"] for each in equation.pair]
        return equation.as_function(lambda trace, x: x.transpose(order).reshape(shapes[trace]))
    axis, shape, old = min(sizes), equation.result_types[0].shape, source.type.shape
    # In row-major order, all of time is run through this many times.
    runs, before = math.prod(old[: source.axis]) * source.folds, math.prod(shape[:axis])
    if len(sizes) > 1 or runs % before or (sizes[axis][1] - shape[axis]) % (runs // before):
        raise NotStreamableError("it does not keep time in order")
    ratio = Fraction(math.prod(shape[axis + 1 :]), math.prod(old[source.axis + 1 :]))
    if ratio == 1:
        return pointwise.nodes(equation)
    # The elements of one new step and of one old step, in a common unit.
    wide, narrow = ratio.as_integer_ratio()
    reach = Reach(span=wide + narrow - 1, low=narrow - 1, stride=wide, spacing=narrow)
    unit = math.prod(shape[axis + 1 :]) // wide

    def compute(run: Run, start: int, stop: int) -> Arrays:
        first, last = reach.first(start), reach.stop(stop)
        low, high = ((each * wide - first * narrow) * unit for each in (start, stop))

        def copy(array: jax.Array) -> jax.Array:
            flat = array.reshape(runs, (last - first) * narrow * unit)
            return lax.slice_in_dim(flat, low, high, axis=1).reshape(result.shape(stop - start))

        return [storage.rearranged_if_needed(copy, run.window(source, first, last))]

    rate = source.rate * narrow // wide
    result = equation.signal(Kind.VIEW, rate=rate, compute=compute, reads=((source, reach),))
    return [result]


def gather(equation: Equation) -> list[Node]:
    """Takes evenly spaced indices along time, such as those of nearest-neighbour resizing."""
    if not pointwise.mixes_time(equation, 0):
        return pointwise.checked(equation)
    source, numbers = only_signal(equation), equation.params["dimension_numbers"]
    shorter, longer = (each.astype(np.int64) for each in equation.concrete(1))
    takes_steps = numbers.start_index_map == numbers.collapsed_slice_dims == (source.axis,)
    if not (takes_steps and shorter.ndim == 2 and len(longer) > len(shorter)):
        raise NotStreamableError(MIXES_TIME)
    stride, spacing = Fraction(source.rate, len(longer) - len(shorter)).as_integer_ratio()
    places = np.arange(len(longer))[:, None] * stride
    offset = int((longer * spacing - places).max())
    expected = (places + offset) // spacing
    is_even = (longer == expected).all() and (shorter == expected[: len(shorter)]).all()
    if not is_even or offset < 0 or shorter.max() >= source.type.shape[source.axis]:
        raise NotStreamableError("its indices are not evenly spaced along the time axis")
    reach = Reach(span=spacing, low=spacing - 1 - offset, stride=stride, spacing=spacing)
    equation.check_windows(source, reach)

    def compute(run: Run, start: int, stop: int) -> Arrays:
        array = run.window(source, reach.first(start), reach.stop(stop))
        indices = reach.first(np.arange(start, stop, dtype=np.int32)) - reach.first(start)
        return equation.bind(array, indices[:, None])

    return equation.signals(Kind.VIEW, compute=compute, reads=((source, reach),))


def iota(equation: Equation) -> list[Node]:
    if equation.params["dimension"] not in equation.sizes():
        return pointwise.nodes(equation)

    def compute(run: Run, start: int, stop: int) -> Arrays:
        steps = run.schedule.rate(result) * run.position + jnp.arange(start, stop, dtype=np.int32)
        shape, dtype = result.shape(stop - start), result.type.dtype
        return [lax.broadcast_in_dim(steps.astype(dtype), shape, [result.axis])]

    result = equation.signal(Kind.VIEW, compute=compute)
    return [result]


def empty(equation: Equation) -> list[Node]:
    """Returns the node for a result with no elements, which needs none of the operands."""
    own = equation.result_types[0]
    for each in equation.operands:  # A longer trace might have elements here.
        if is_from_short_trace(each.found):
            raise each.found
    if not equation.sizes():
        return [Value(type=own, compute=lambda _: [jnp.zeros(own.shape, own.dtype)])]
    result = equation.signal(Kind.POINTWISE, is_uniform=True)
    return [
        dataclasses.replace(result, compute=lambda _, start, stop: [result.zeros(stop - start)])
    ]
