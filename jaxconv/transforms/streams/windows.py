"""Equations that slide a window along the time axis: convolutions and pooling."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv.numerics.arithmetic import Arrays
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.geometry import Axis
from jaxconv.transforms.streams import moves, pointwise
from jaxconv.transforms.streams.equation import (
    MIXES_TIME,
    Equation,
    NotStreamableError,
    TraceTooShortError,
)
from jaxconv.transforms.streams.graph import Kind, Node, Reach, Signal, Value
from jaxconv.transforms.streams.moves import with_entry
from jaxconv.transforms.streams.run import Run

_NUMPY_MODES = {"replicate": "edge", "reflect": "reflect", "circular": "wrap"}


@dataclasses.dataclass(frozen=True)
class _Piece:
    """The inputs that some consecutive outputs read.

    Attributes:
      padding: What gives just those outputs. It is (0, 0) unless the inputs are spaced out.
      old: How many of the inputs came with earlier chunks.
      read: Returns the inputs from one offset to another.
    """

    count: int
    outputs: int
    padding: tuple[int, int]
    old: int
    read: Callable[[int, int], jax.Array]


def _sliding(
    equation: Equation,
    source: Signal,
    reach: Reach,
    others: Sequence[Node],
    apply: Callable[..., Arrays],
    fill: Value | None = None,
) -> list[Node]:
    """Returns the nodes of `apply(piece, *others)`. Signals among those run with the results."""
    if not equation.sizes():
        raise TraceTooShortError("its window is longer than the signal")
    # A window may fall between two spaced inputs. It is then given the earlier one, and crops it.
    wider = max(reach.spacing - reach.span, 0)
    reads = dataclasses.replace(reach, span=reach.span + wider, low=reach.low + wider)
    padded = moves.filled(source, reads, fill)

    def compute(run: Run, start: int, stop: int) -> Arrays:
        first, count = reads.first(start), reads.stop(stop) - reads.first(start)
        piece = _Piece(
            count,
            stop - start,
            reach.padding(first, count, start, stop),
            -run.delay(source) - first,
            lambda begin, end: run.window(padded, first + begin, first + end),
        )
        given: Any = others
        return apply(
            piece,
            *(run.window(a, start, stop) if isinstance(a, Signal) else run.value(a) for a in given),
        )

    return equation.signals(
        Kind.WINDOW,
        compute=compute,
        reads=((padded, reads), *((each, Reach()) for each in others if isinstance(each, Signal))),
        values=tuple(each for each in others if isinstance(each, Value)),
    )


def _with_lax_padding(
    equation: Equation, source: Signal, index: int, reach: Reach, fill: Value | None = None
) -> list[Node]:
    """Returns the nodes of one of `lax`'s equations, whose `padding[index]` is for time."""
    equation.check_windows(source, reach)
    padding, others = equation.same(lambda each: each.params["padding"]), equation.nodes[1:]
    if any(isinstance(each, Signal) for each in others):
        raise NotStreamableError(MIXES_TIME)

    def apply(piece: _Piece, *others: jax.Array) -> Arrays:
        own = with_entry(padding, index, piece.padding)
        return equation.bind(piece.read(0, piece.count), *others, padding=own)

    return _sliding(equation, source, reach, others, apply, fill)


def lax_conv(equation: Equation) -> list[Node]:
    source, params = equation.nodes[0], equation.params
    (_, _, *spatial), (_, _, *taps), _ = params["dimension_numbers"]
    if not isinstance(source, Signal) or source.axis not in spatial:
        return pointwise.checked(equation)
    index = spatial.index(source.axis)
    span = (equation.nodes[1].type.shape[taps[index]] - 1) * params["rhs_dilation"][index] + 1
    steps = params["window_strides"][index], params["lhs_dilation"][index]
    return _with_lax_padding(
        equation, source, index, Reach(span, params["padding"][index][0], *steps)
    )


def pool(equation: Equation) -> list[Node]:
    source, params = moves.only_signal(equation), equation.params
    axis, dtype = source.axis, source.type.dtype
    if len({each.params["window_dimensions"] for each in equation.pair}) > 1:
        raise NotStreamableError(MIXES_TIME)
    span = (params["window_dimensions"][axis] - 1) * params["window_dilation"][axis] + 1
    steps = params["window_strides"][axis], params["base_dilation"][axis]
    reach = Reach(span, params["padding"][axis][0], *steps)
    if reach == Reach() and params["padding"][axis] == (0, 0):
        return pointwise.nodes(equation)
    fill: Any = equation.nodes[-1] if equation.name == "reduce_window" else None
    if equation.name in ("reduce_window_max", "reduce_window_min"):
        limits: tuple[Any, Any] = (-np.inf, np.inf)
        if not jnp.issubdtype(dtype, jnp.inexact):
            limits = (
                (False, True) if dtype.kind == "b" else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
            )
        identity: Any = np.array(limits[equation.name.endswith("min")], dtype)
        fill = Value(type=jax.typeof(identity), compute=lambda _: [identity])
    return _with_lax_padding(equation, source, axis, reach, fill)


def conv(equation: Equation) -> list[Node]:
    """Returns the nodes of jaxconv's own convolution, transposed or not."""
    spec: ConvSpec = equation.params["spec"]
    named = dict(zip(spec.operand_names, equation.nodes, strict=True))
    source, spatial = named.pop("x"), spec.layout.data_axes(spec.geometry.rank + 2)[1:-1]
    if not isinstance(source, Signal) or source.axis not in spatial:
        return pointwise.checked(equation)
    index = spatial.index(source.axis)
    time, history = spec.geometry.axes[index], named.pop("history", None)
    signals = [name for name, node in named.items() if isinstance(node, Signal)]
    wraps = spec.is_transposed and time.mode != "zeros"
    if wraps or {*signals} - {"residual"} or isinstance(history, Signal):
        raise NotStreamableError(MIXES_TIME)
    reach = Reach(time.span, time.low, time.stride)
    if spec.is_transposed:
        reach = Reach(time.span, time.span - 1 - time.low, spacing=time.stride)
    equation.check_windows(source, reach)
    equation.same(
        lambda each: dataclasses.replace(each.params["spec"].geometry.axes[index], size=0)
    )
    if history is not None:
        source = moves.joined([history], source, [])
        reach = dataclasses.replace(reach, low=reach.low - spec.history_length * reach.spacing)
    elif time.mode != "zeros":
        source = _with_copied_padding(equation, source, time)
        reach = dataclasses.replace(reach, low=min(time.low, 0))

    def apply(piece: _Piece, *others: jax.Array) -> Arrays:
        own = _for_piece(spec, index, piece)
        old = own.history_length if own.has_history else 0
        arrays = dict(zip(named, others, strict=True))
        arrays |= {"history": piece.read(0, old), "x": piece.read(old, piece.count)}
        return equation.bind(*(arrays[name] for name in own.operand_names), spec=own)

    return _sliding(equation, source, reach, list(named.values()), apply)


def _with_copied_padding(equation: Equation, source: Signal, time: Axis) -> Any:
    widths = with_entry(
        [(0, 0)] * source.type.ndim, source.axis, (max(time.low, 0), max(time.high, 0))
    )
    return equation.as_function(lambda _, x: jnp.pad(x, widths, _NUMPY_MODES[time.mode]), 1)[0].node


def _for_piece(spec: ConvSpec, index: int, piece: _Piece) -> ConvSpec:
    """Returns the spec for one piece. Where it can, it reads the old inputs as a history."""
    whole = spec.geometry.axes[index]
    time, old = Axis(piece.count, whole.kernel, whole.stride, whole.dilation), piece.old
    has_history = index == 0 and 0 < old < min(piece.count, time.span)
    if spec.is_transposed:
        low, high = (time.span - 1 - each for each in piece.padding)
        has_history &= old == (time.span - 1) // time.stride and low == old * time.stride
        time = dataclasses.replace(
            time, size=piece.outputs, low=0 if has_history else low, high=high
        )
    elif has_history:
        time = dataclasses.replace(time, size=piece.count - old, low=old)
    geometry = spec.geometry.replace(axes=with_entry(spec.geometry.axes, index, time))
    return spec.replace(geometry=geometry, has_history=has_history)
