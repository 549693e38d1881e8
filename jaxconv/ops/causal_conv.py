"""The causal convolutions and `initial_history`: convolving a stream one chunk at a time."""

import functools
from collections.abc import Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxconv.dispatch.implementations import ImplementationName
from jaxconv.ops import call, segments
from jaxconv.ops.next_history import next_history
from jaxconv.ops.options import AxisNames, Padding, Pair, stream_overloads
from jaxconv.ops.packing import PackedWeights
from jaxconv.ops.quantized import stream as quantized
from jaxconv.ops.quantized.arguments import Requantize
from jaxconv.ops.quantized.array import Quantized
from jaxconv.ops.rules import mapped
from jaxconv.spec import checks, stream
from jaxconv.spec.activation import ActivationLike
from jaxconv.spec.conv import ConvSpec, Operands
from jaxconv.spec.conv_arguments import BUILDERS, STREAM_OPS, StreamOpName
from jaxconv.spec.geometry import PaddingMode
from jaxconv.spec.layout import LayoutName
from jaxconv.spec.norm import Norm
from jaxconv.spec.numerics import Numerics
from jaxconv.xla import history as histories

_first_history = mapped.straight_through(histories.first)


@stream_overloads
def causal_conv(
    x: ArrayLike | Quantized,
    w: ArrayLike | Quantized | PackedWeights,
    bias: ArrayLike | None = None,
    *,
    history: ArrayLike | Quantized | None = None,
    history_length: int | None = None,
    segment_ids: ArrayLike | None = None,
    stride: int | Sequence[int] = 1,
    padding: Padding = "same",
    padding_mode: PaddingMode | Sequence[PaddingMode] = "zeros",
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    layout: LayoutName = "channels_last",
    residual: ArrayLike | None = None,
    activation: ActivationLike = None,
    norm: Norm | None = None,
    return_prenorm: bool = False,
    numerics: Numerics = Numerics(),
    key: jax.Array | None = None,
    workspace_limit: int | None = None,
    implementation: ImplementationName | None = None,
    axis_names: AxisNames = None,
    requantize: Requantize = None,
) -> tuple[jax.Array | Pair, jax.Array]:
    """Convolves one chunk of a stream that runs along the first spatial axis.

    The outputs of successive chunks, joined, are those of `conv` with causal padding on the whole
    stream. Arguments that are not listed here are `conv`'s.

    Args:
      x: A chunk of any length. It gives the outputs whose windows end in it, which may be none.
      history: What the last call returned, or None to start a stream.
      history_length: The causal padding. It is dilation * (k - 1) by default, and may be up to
        stride - 1 shorter, as in EnCodec.
      segment_ids: (N, T) integers, for packed sequences. Each change of id starts a new stream, so
        no window reads across it. A history continues the chunk's first segment, unless the shape
        is (N, 1 + T), where the first id is that of the history's last frame.
      padding: For the other spatial axes: one entry, or one for each of them.
      padding_mode: One mode, or one for each spatial axis. The first axis's starts a stream, and
        must then be "zeros" or "replicate".

    Returns:
      What `conv` would return, and the next history: the last inputs, in x's layout and dtype. Its
      length is `history_length` while the stride divides every chunk, and otherwise carries the
      stride's phase.
    """
    x = _as_chunk(x)
    operands, spec = call.check(BUILDERS["causal_conv"], **locals())
    if segment_ids is None or operands.x.shape[spec.time_axis] == 0:
        return _run(operands, spec, key, implementation, requantize)
    mode = stream.start_mode(padding_mode, spec.geometry.rank, "a segment", "drop segment_ids")
    both = functools.partial(
        segments.windows_and_history, ids=jnp.asarray(segment_ids), spec=spec, mode=mode
    )
    following: Any
    if isinstance(chunk := operands.x, Quantized):
        checked = quantized.with_checked_scales(chunk, operands.history)
        windows = quantized.moved(lambda *each: both(*each)[0], checked, operands.history)
        following = quantized.moved(lambda *each: both(*each)[1], chunk, operands.history)
    else:
        windows, following = both(chunk, operands.history)
    apart = stream.with_windows_apart(spec)
    return call.run(operands._replace(x=windows), apart, key, implementation, requantize), following


@stream_overloads
def causal_conv_transpose(
    x: ArrayLike | Quantized,
    w: ArrayLike | Quantized,
    bias: ArrayLike | None = None,
    *,
    history: ArrayLike | Quantized | None = None,
    stride: int | Sequence[int] = 1,
    padding: Padding = "same",
    output_padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    layout: LayoutName = "channels_last",
    residual: ArrayLike | None = None,
    activation: ActivationLike = None,
    norm: Norm | None = None,
    return_prenorm: bool = False,
    numerics: Numerics = Numerics(),
    key: jax.Array | None = None,
    workspace_limit: int | None = None,
    implementation: ImplementationName | None = None,
    axis_names: AxisNames = None,
    requantize: Requantize = None,
) -> tuple[jax.Array | Pair, jax.Array]:
    """Upsamples one chunk of a stream that runs along the first spatial axis.

    The outputs of successive chunks, joined, are those of `conv_transpose` with causal padding on
    the whole stream. Arguments that are not listed here are `conv_transpose`'s.

    Args:
      x: A chunk of any length. Each of its frames gives `stride` outputs.
      history: What the last call returned, or None to start a stream.
      padding, output_padding: For the other spatial axes: one entry, or one for each of them.

    Returns:
      What `conv_transpose` would return, and the next history: the last
      dilation * (k - 1) // stride inputs, in x's layout and dtype.
    """
    x = _as_chunk(x)
    operands, spec = call.check(BUILDERS["causal_conv_transpose"], **locals())
    return _run(operands, spec, key, implementation, requantize)


def _as_chunk(x: ArrayLike | Quantized) -> ArrayLike | Quantized:
    return x.dequantize() if isinstance(x, Quantized) and not quantized.keeps_values(x) else x


def _run(
    operands: Operands, spec: ConvSpec, key: object, implementation: object, requantize: object
) -> tuple[Any, Any]:
    y = call.run(operands, spec, key, implementation, requantize)
    return y, next_history(operands, jax.tree.leaves(y)[0], spec, implementation)


@overload
def initial_history(
    x: ArrayLike, w: ArrayLike | Quantized | PackedWeights, **options: Any
) -> jax.Array: ...
@overload
def initial_history(
    x: Quantized, w: ArrayLike | Quantized | PackedWeights, **options: Any
) -> jax.Array | Quantized: ...
def initial_history(
    x: ArrayLike | Quantized,
    w: ArrayLike | Quantized | PackedWeights,
    *,
    op: StreamOpName = "causal_conv",
    **options: Any,
) -> jax.Array | Quantized:
    """Returns the history that `history=None` stands for, to use as a `lax.scan`'s first carry.

    Args:
      x: The stream's first chunk.
      w: The weights, of which only the shape is read.
      op: "causal_conv" or "causal_conv_transpose".
      **options: That function's other keyword arguments.
    """
    is_transposed = checks.choice("op", op, STREAM_OPS) == "causal_conv_transpose"
    call.check_keywords(causal_conv_transpose if is_transposed else causal_conv, options)
    if options.get("history") is not None:
        raise TypeError("history is an array, but initial_history makes one; leave it out.")
    operands, spec = call.check(BUILDERS[op], x=_as_chunk(x), w=w, **options)
    if isinstance(operands.x, Quantized):
        return quantized.moved(lambda x, _: _first_history(x, stream=spec), operands.x, None)
    return _first_history(operands.x, stream=spec)
