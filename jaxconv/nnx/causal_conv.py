"""`CausalConv`, a convolution layer for streams."""

from collections.abc import Sequence
from typing import Any, Literal, Unpack, overload

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from flax.typing import Initializer, PrecisionLike, PromoteDtypeFn
from jax.typing import ArrayLike, DTypeLike

from jaxconv.dispatch.implementations import ImplementationName
from jaxconv.nnx import padding as flax_padding
from jaxconv.nnx.arguments import BIAS_INIT, KERNEL_INIT, NO_METADATA, Metadata
from jaxconv.nnx.layer import CallOptions, ConvLayer, Output, base_arguments
from jaxconv.nnx.rms_norm import RMSNorm
from jaxconv.ops.causal_conv import causal_conv, initial_history
from jaxconv.spec.activation import ActivationLike
from jaxconv.spec.geometry import PaddingMode
from jaxconv.spec.numerics import Numerics


class CausalConv(ConvLayer):
    """A `Conv` that is causal on its first spatial axis, and takes a stream chunk by chunk.

    It holds no history: each call returns the next. Its parameters are those of a `Conv`, and so
    are the arguments that are not listed here.

    Args:
      padding: For the spatial axes after the first.
      padding_mode: One mode, or one for each spatial axis. The first pads a stream's start.
      history_length: As for `jaxconv.causal_conv`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] | None = 1,
        *,
        padding: flax_padding.Padding = "SAME",
        kernel_dilation: int | Sequence[int] | None = 1,
        feature_group_count: int = 1,
        use_bias: bool = True,
        mask: ArrayLike | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        kernel_init: Initializer = KERNEL_INIT,
        bias_init: Initializer = BIAS_INIT,
        promote_dtype: PromoteDtypeFn = dtypes.promote_dtype,
        preferred_element_type: DTypeLike | None = None,
        rngs: nnx.Rngs,
        kernel_metadata: Metadata = NO_METADATA,
        bias_metadata: Metadata = NO_METADATA,
        padding_mode: PaddingMode | Sequence[PaddingMode] = "zeros",
        history_length: int | None = None,
        activation: ActivationLike = None,
        norm: RMSNorm | None = None,
        numerics: Numerics = Numerics(),
        workspace_limit: int | None = None,
        implementation: ImplementationName | None = None,
    ) -> None:
        super().__init__(**base_arguments(locals()))
        self.history_length = history_length

    def _check_padding(self) -> None:
        flax_padding.check(self.padding, self.padding_mode[1:])
        if len(self.kernel_size) == 1 and self.padding in tuple(flax_padding.MODES):
            raise ValueError(
                f"padding={self.padding!r} is for the spatial axes after the first, and this layer "
                "has none; leave it out, and pad a stream's start with padding_mode."
            )

    @overload
    def __call__(
        self,
        inputs: ArrayLike,
        history: ArrayLike | None = None,
        *,
        segment_ids: ArrayLike | None = None,
        **kw: Unpack[CallOptions[Literal[False]]],
    ) -> tuple[jax.Array, jax.Array]: ...
    @overload
    def __call__(
        self,
        inputs: ArrayLike,
        history: ArrayLike | None = None,
        *,
        segment_ids: ArrayLike | None = None,
        **kw: Unpack[CallOptions[bool]],
    ) -> tuple[Output, jax.Array]: ...
    def __call__(
        self,
        inputs: ArrayLike,
        history: ArrayLike | None = None,
        *,
        segment_ids: ArrayLike | None = None,
        residual: ArrayLike | None = None,
        return_prenorm: bool = False,
        key: jax.Array | None = None,
    ) -> tuple[Output, jax.Array]:
        """Returns what `Conv` would for this chunk, and the next history.

        Args:
          inputs: A chunk, (*batch, T, *S, in_features).
          history: What the last call returned, or None to start a stream.
          segment_ids: (*batch, T), as for `jaxconv.causal_conv`.
          residual, return_prenorm, key: As for `Conv`.
        """
        batch, x, kernel, bias = self._operands(inputs)
        history = batch.flatten("history", history)
        options = self._stream_options(x) | self._options(
            batch, x, bias, residual, return_prenorm, key
        )
        options["segment_ids"] = batch.flatten("segment_ids", segment_ids)
        return batch.restore(causal_conv(x, kernel, bias, history=history, **options))

    def initial_history(self, inputs: ArrayLike) -> jax.Array:
        """Returns the array that `history=None` stands for, given a stream's first chunk."""
        batch, x, kernel, _ = self._operands(inputs)
        options = self._window() | self._stream_options(x)
        return batch.restore(initial_history(x, kernel, **options))

    def _stream_options(self, x: jax.Array) -> dict[str, Any]:
        time, *others = self._axes(x)
        padding, modes = flax_padding.for_conv(self.padding, others)
        return {
            "history_length": self.history_length,
            "padding": padding,
            "padding_mode": (time.mode, *modes),
        }
