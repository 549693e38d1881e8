"""`CausalConv`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from jax.typing import ArrayLike

from jaxconv.nnx import padding as flax_padding
from jaxconv.nnx.arguments import BIAS_INIT, KERNEL_INIT, NO_METADATA, Initializer, Metadata
from jaxconv.nnx.layer import ConvLayer
from jaxconv.nnx.rms_norm import RMSNorm
from jaxconv.ops.causal_conv import causal_conv, initial_history
from jaxconv.ops.conv import Padding
from jaxconv.spec.numerics import Numerics


class CausalConv(ConvLayer):
    """A `Conv` that is causal on its first spatial axis, and takes a stream chunk by chunk.

    It holds no history: each call returns the next. Its parameters are those of a `Conv`, and so
    are the arguments that are not listed here.

    Args:
      padding: For the spatial axes after the first.
      padding_mode: One mode, or one for each spatial axis. The first axis's starts a stream.
      history_length: As for `jaxconv.causal_conv`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] | None = 1,
        *,
        padding: Padding = "SAME",
        kernel_dilation: int | Sequence[int] | None = 1,
        feature_group_count: int = 1,
        use_bias: bool = True,
        mask: ArrayLike | None = None,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        precision: Any = None,
        kernel_init: Initializer = KERNEL_INIT,
        bias_init: Initializer = BIAS_INIT,
        promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
        preferred_element_type: Any = None,
        rngs: nnx.Rngs,
        kernel_metadata: Metadata = NO_METADATA,
        bias_metadata: Metadata = NO_METADATA,
        padding_mode: str | Sequence[str] = "zeros",
        history_length: int | None = None,
        activation: str | tuple[str, float] | None = None,
        norm: RMSNorm | None = None,
        numerics: Numerics = Numerics(),
        workspace_limit: int | None = None,
        implementation: str | None = None,
    ) -> None:
        super().__init__(
            in_features,
            out_features,
            kernel_size,
            strides,
            padding=padding,
            kernel_dilation=kernel_dilation,
            feature_group_count=feature_group_count,
            use_bias=use_bias,
            mask=mask,
            dtype=dtype,
            param_dtype=param_dtype,
            precision=precision,
            kernel_init=kernel_init,
            bias_init=bias_init,
            promote_dtype=promote_dtype,
            preferred_element_type=preferred_element_type,
            rngs=rngs,
            kernel_metadata=kernel_metadata,
            bias_metadata=bias_metadata,
            padding_mode=padding_mode,
            activation=activation,
            norm=norm,
            numerics=numerics,
            workspace_limit=workspace_limit,
            implementation=implementation,
        )
        flax_padding.check(self.padding, self.padding_mode[1:])
        if len(self.kernel_size) == 1 and self.padding in tuple(flax_padding.MODES):
            raise ValueError(
                f"padding={padding!r} is for the spatial axes after the first, and kernel_size="
                f"{kernel_size!r} has none; leave it out, and start a stream with padding_mode."
            )
        self.history_length = history_length

    def __call__(
        self,
        inputs: ArrayLike,
        history: ArrayLike | None = None,
        *,
        residual: ArrayLike | None = None,
        return_prenorm: bool = False,
        key: jax.Array | None = None,
    ) -> tuple[Any, jax.Array]:
        """Returns what `Conv` would for this chunk, and the next history.

        Args:
          inputs: A chunk, (*batch, T, *S, in_features).
          history: What the last call returned, or None to start a stream.
          residual, return_prenorm, key: As for `Conv`.
        """
        batch, x, kernel, bias = self._operands(inputs)
        results = causal_conv(
            x,
            kernel,
            bias,
            history=batch.flatten("history", history),
            residual=batch.flatten("residual", residual),
            return_prenorm=return_prenorm,
            **self._stream_options(x),
            **self._options(x, key),
        )
        return batch.restore(results)

    def initial_history(self, inputs: ArrayLike) -> jax.Array:
        """What `history=None` stands for before this first chunk, as an array to carry."""
        batch, x, kernel, _ = self._operands(inputs)
        history = initial_history(
            x,
            kernel,
            stride=self.strides,
            dilation=self.kernel_dilation,
            groups=self.feature_group_count,
            **self._stream_options(x),
        )
        return batch.restore(history)

    def _stream_options(self, x: jax.Array) -> dict[str, Any]:
        time, *others = self._axes(x)
        padding, modes = flax_padding.for_conv(self.padding, others)
        return {
            "history_length": self.history_length,
            "padding": padding,
            "padding_mode": (time.mode, *modes),
        }
