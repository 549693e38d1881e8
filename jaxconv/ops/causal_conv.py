"""`causal_conv` and `initial_history`: convolving a stream one chunk at a time."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxconv.dispatch.implementations import ImplementationName
from jaxconv.ops import call
from jaxconv.ops.options import AxisNames, Padding, Pair, stream_overloads
from jaxconv.ops.packing import PackedWeights
from jaxconv.ops.rules import mapped
from jaxconv.spec.activation import ActivationLike
from jaxconv.spec.conv_arguments import build_causal_conv_spec
from jaxconv.spec.geometry import PaddingMode
from jaxconv.spec.layout import LayoutName
from jaxconv.spec.norm import Norm
from jaxconv.spec.numerics import Numerics
from jaxconv.xla import history as histories

_first_history = mapped.straight_through(histories.first)
_next_history = mapped.straight_through(histories.after)


@stream_overloads
def causal_conv(
    x: ArrayLike,
    w: ArrayLike | PackedWeights,
    bias: ArrayLike | None = None,
    *,
    history: ArrayLike | None = None,
    history_length: int | None = None,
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
) -> tuple[jax.Array | Pair, jax.Array]:
    """Convolves one chunk of a stream that runs along the first spatial axis.

    The outputs of successive chunks, joined, are those of `conv` with causal padding on the whole
    stream. Arguments that are not listed here are `conv`'s.

    Args:
      x: A chunk of any length that the first axis's stride divides.
      history: What the last call returned, or None to start a stream.
      history_length: The causal padding. It is dilation * (k - 1) by default, and may be up to
        stride - 1 shorter, as in EnCodec.
      padding: For the other spatial axes: one entry, or one for each of them.
      padding_mode: One mode, or one for each spatial axis. The first axis's starts a stream, and
        must then be "zeros" or "replicate".

    Returns:
      What `conv` would return, and the next history: the last `history_length` inputs, in x's
      layout and dtype. Its shape does not depend on the chunk's length.
    """
    operands, spec = call.check(build_causal_conv_spec, **locals())
    y = call.run(operands, spec, key, implementation)
    inputs = [each for each in (operands.x, operands.history) if each is not None]
    return y, _next_history(*inputs, stream=spec)


def initial_history(x: ArrayLike, w: ArrayLike | PackedWeights, **options: Any) -> jax.Array:
    """Returns the history that `history=None` stands for, to use as a `lax.scan`'s first carry.

    Args:
      x: The stream's first chunk.
      w: The weights, of which only the shape is read.
      **options: `causal_conv`'s other keyword arguments.
    """
    call.check_keywords(causal_conv, options)
    if options.get("history") is not None:
        raise TypeError("history is an array, but initial_history makes one; leave it out.")
    operands, spec = call.check(build_causal_conv_spec, x=x, w=w, **options)
    return _first_history(operands.x, stream=spec)
