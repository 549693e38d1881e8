"""`Conv`, a replacement for `flax.nnx.Conv`."""

import dataclasses
from typing import Any, Literal, Unpack, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxconv.nnx import arguments
from jaxconv.nnx import padding as flax_padding
from jaxconv.nnx.conv_transpose import flip_taps
from jaxconv.nnx.layer import CallOptions, ConvLayer, Output
from jaxconv.ops.conv import conv
from jaxconv.ops.conv_transpose import conv_transpose
from jaxconv.spec import symbolic
from jaxconv.spec.geometry import padding_amounts, padding_entries

type _Sharding = jax.NamedSharding | jax.P | None


class Conv(ConvLayer):
    """`flax.nnx.Conv`, computed by `jaxconv.conv`.

    The parameters, their initial values and the arguments up to `bias_metadata` are Flax's, except
    as listed here. The later arguments are `jaxconv.conv`'s.

    Args:
      kernel_size: One size for each spatial axis. An int makes a 1-D layer.
      padding: As in Flax, or as in `jaxconv.conv`.
      precision: Operands are rounded only if it names their format, as "BF16_BF16_F32" does.
      conv_general_dilated: Refused unless it is `lax`'s or `jaxconv.lax`'s.
      rngs: Stochastic rounding forks its "rounding" stream, or else the default one. After
        `eval()`, the layer rounds to nearest.
      norm: An `RMSNorm` of `out_features`, to apply before the activation.
    """

    @overload
    def __call__(
        self,
        inputs: ArrayLike,
        out_sharding: _Sharding = None,
        **kw: Unpack[CallOptions[Literal[False]]],
    ) -> jax.Array: ...
    @overload
    def __call__(
        self, inputs: ArrayLike, out_sharding: _Sharding = None, **kw: Unpack[CallOptions[bool]]
    ) -> Output: ...
    def __call__(
        self,
        inputs: ArrayLike,
        out_sharding: _Sharding = None,
        *,
        residual: ArrayLike | None = None,
        return_prenorm: bool = False,
        key: jax.Array | None = None,
    ) -> Output:
        """Returns activation(norm(inputs * kernel + bias + residual)).

        Args:
          inputs: (*batch, *S, in_features), with any number of batch axes.
          out_sharding: What to reshard the result to, on explicit mesh axes. As in Flax, it is for
            the result with its batch axes merged into one.
          residual: An array that broadcasts to the result, with all of its batch axes or none.
          return_prenorm: Whether to return the pair (result, value before the norm).
          key: A key for stochastic rounding, in place of the next from the layer's stream.
        """
        batch, x, kernel, bias = self._operands(inputs)
        options = self._options(batch, x, bias, residual, return_prenorm, key)
        y = self._convolve(x, kernel, bias, options)
        return batch.restore(y if out_sharding is None else jax.sharding.reshard(y, out_sharding))

    def _convolve(
        self, x: jax.Array, kernel: jax.Array, bias: jax.Array | None, options: dict[str, Any]
    ) -> Output:
        spacing = arguments.steps("input_dilation", self.input_dilation, len(self.kernel_size))
        if max(spacing) > 1 and isinstance(self.padding, str):
            raise ValueError(
                f"padding={self.padding!r} has no meaning with input_dilation={spacing}; pass "
                "(low, high) for each axis, or use ConvTranspose."
            )
        axes = self._axes(x)
        padding, modes = flax_padding.for_conv(self.padding, axes)
        spread = [
            dataclasses.replace(axis, size=symbolic.larger((axis.size - 1) * step + 1, 0))
            for axis, step in zip(axes, spacing, strict=True)
        ]
        amounts = list(map(padding_amounts, padding_entries(padding, len(axes)), spread))
        sizes = [
            dataclasses.replace(a, low=n[0], high=n[1]).out
            for a, n in zip(spread, amounts, strict=True)
        ]
        if any(symbolic.surely_above(1, size) for size in sizes):
            return self._empty(x, sizes, options)
        if max(spacing) > 1 and max(options["stride"]) == 1 and set(modes) == {"zeros"}:
            trimmed = list(map(flax_padding.trimmed, amounts, axes))
            options |= {"stride": spacing, "padding": trimmed}
            return conv_transpose(x, flip_taps(kernel), bias, **options)
        if max(spacing) > 1:
            gaps = [(0, 0, step - 1) for step in (1, *spacing, 1)]
            x = jax.lax.pad(x, jnp.zeros((), x.dtype), gaps)
        return conv(x, kernel, bias, padding=amounts, padding_mode=modes, **options)
