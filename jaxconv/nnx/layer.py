"""What the three convolution layers share: parameters, types, keys and the epilogue."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from jaxconv.nnx import arguments, rms_norm
from jaxconv.nnx.arguments import Initializer, Metadata
from jaxconv.nnx.batch import Batch
from jaxconv.ops import arrays
from jaxconv.spec import checks, formats
from jaxconv.spec.activation import parse_activation
from jaxconv.spec.geometry import PADDING_MODES, Axis
from jaxconv.spec.numerics import Numerics, check_numerics

ROUNDING_STREAM = "rounding"


class ConvLayer(nnx.Module):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Any,
        strides: Any,
        *,
        padding: Any,
        kernel_dilation: Any,
        feature_group_count: int,
        use_bias: bool,
        mask: Any,
        dtype: Any,
        param_dtype: Any,
        precision: Any,
        kernel_init: Initializer,
        bias_init: Initializer,
        promote_dtype: Callable[..., Any],
        preferred_element_type: Any,
        rngs: nnx.Rngs,
        kernel_metadata: Metadata,
        bias_metadata: Metadata,
        activation: Any,
        norm: rms_norm.RMSNorm | None,
        numerics: Numerics,
        workspace_limit: int | None,
        implementation: str | None,
        padding_mode: Any = "zeros",
        swaps_features: bool = False,
    ) -> None:
        self.in_features = checks.integer("in_features", in_features, least=1)
        self.out_features = checks.integer("out_features", out_features, least=1)
        self.feature_group_count = _groups(feature_group_count, in_features, out_features)
        self.kernel_size = arguments.kernel_size(kernel_size)
        rank = len(self.kernel_size)
        self.strides = arguments.steps("strides", strides, rank)
        self.kernel_dilation = arguments.steps("kernel_dilation", kernel_dilation, rank)
        self.padding = arguments.frozen(padding)
        self.padding_mode = tuple(
            checks.choice("padding_mode", each, PADDING_MODES)
            for each in arguments.per_axis("padding_mode", padding_mode, rank)
        )
        arguments.check_precision(precision)
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.promote_dtype = promote_dtype
        self.numerics = _storing_as(preferred_element_type, check_numerics(numerics))
        parse_activation(activation)
        self.activation = arguments.frozen(activation)
        if norm is not None:
            rms_norm.check_fusable(norm, self.out_features, dtype)
        self.norm = norm
        self.workspace_limit = workspace_limit
        self.implementation = implementation
        self.deterministic = False

        features = (self.in_features, self.out_features)
        split, whole = features[::-1] if swaps_features else features
        self.kernel_shape = (*self.kernel_size, split // self.feature_group_count, whole)
        if mask is not None and np.shape(mask) != self.kernel_shape:
            raise ValueError(
                f"mask has shape {np.shape(mask)}; pass the kernel's, {self.kernel_shape}."
            )
        self.mask = None if mask is None else arrays.as_array("mask", mask)
        # Keys are drawn in Flax's order, so that the same rngs give the same values.
        initial = kernel_init(rngs.params(), self.kernel_shape, param_dtype)
        self.kernel = nnx.Param(initial, **kernel_metadata)
        self.use_bias = use_bias
        self.bias: nnx.Param[jax.Array] | None = nnx.data(None)
        if use_bias:
            initial = bias_init(rngs.params(), (self.out_features,), param_dtype)
            self.bias = nnx.Param(initial, **bias_metadata)
        self.rngs = _rounding_stream(rngs) if numerics.rounding == "stochastic" else None

    def set_view(self, deterministic: bool | None = None) -> None:
        """For `nnx.view`.

        Args:
          deterministic: Whether stochastic rounding gives way to rounding to nearest.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def _operands(self, inputs: ArrayLike) -> tuple[Batch, jax.Array, jax.Array, jax.Array | None]:
        """The batch axes, then x with only one, the kernel and the bias, all promoted."""
        x, item_ndim = arrays.as_array("inputs", inputs), len(self.kernel_size) + 1
        if x.ndim < item_ndim or x.shape[-1] != self.in_features:
            raise ValueError(
                f"inputs has shape {x.shape}; pass any batch axes, one axis for each entry of "
                f"kernel_size={self.kernel_size}, and in_features={self.in_features} last."
            )
        batch = Batch(x.shape[:-item_ndim], item_ndim)
        kernel = self.kernel[...] if self.mask is None else self.kernel[...] * self.mask
        bias = None if self.bias is None else self.bias[...]
        x, kernel, bias = self.promote_dtype((x, kernel, bias), dtype=self.dtype)
        return batch, batch.flatten("inputs", x), kernel, bias

    def _axes(self, x: jax.Array) -> Sequence[Axis]:
        fields = (x.shape[1:-1], self.kernel_size, self.strides, self.kernel_dilation)
        return [
            Axis(size, taps, step, spacing, mode=mode)
            for size, taps, step, spacing, mode in zip(*fields, self.padding_mode, strict=True)
        ]

    def _options(self, x: jax.Array, key: jax.Array | None) -> dict[str, Any]:
        """The arguments that the three functions share. It may advance the rounding stream."""
        numerics = self.numerics
        if numerics.out_dtype is None and x.dtype.name in formats.FLOAT_DTYPES:
            numerics = dataclasses.replace(numerics, out_dtype=x.dtype)  # Even fp8, as in Flax.
        if numerics.rounding == "stochastic":
            if self.deterministic:
                numerics = dataclasses.replace(numerics, rounding="nearest")
            elif key is None and self.rngs is not None:
                key = self.rngs()
        return {
            "stride": self.strides,
            "dilation": self.kernel_dilation,
            "groups": self.feature_group_count,
            "activation": self.activation,
            "norm": None if self.norm is None else rms_norm.as_fused(self.norm),
            "numerics": numerics,
            "key": key,
            "workspace_limit": self.workspace_limit,
            "implementation": self.implementation,
        }


def _groups(count: Any, in_features: int, out_features: int) -> int:
    groups = checks.integer("feature_group_count", count, least=1)
    if in_features % groups or out_features % groups:
        raise ValueError(
            f"feature_group_count={groups} does not divide both in_features={in_features} and "
            f"out_features={out_features}; pass a common divisor."
        )
    return groups


def _storing_as(preferred_element_type: Any, numerics: Numerics) -> Numerics:
    if preferred_element_type is None:
        return numerics
    name = jnp.dtype(preferred_element_type).name
    if numerics.out_dtype not in (None, name):
        raise ValueError(
            f"preferred_element_type={name!r} contradicts numerics.out_dtype="
            f"{numerics.out_dtype!r}; pass only one."
        )
    return dataclasses.replace(numerics, out_dtype=name)


def _rounding_stream(rngs: nnx.Rngs) -> nnx.RngStream:
    if ROUNDING_STREAM not in rngs and "default" not in rngs:
        raise ValueError(
            f"rounding='stochastic' needs keys, but rngs has only the streams {list(rngs)}; pass "
            f"nnx.Rngs(seed), or add {ROUNDING_STREAM}=seed."
        )
    return rngs[ROUNDING_STREAM].fork()
