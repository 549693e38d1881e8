"""The base class of the convolution layers."""

import dataclasses
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.nnx.nn import dtypes
from flax.typing import ConvGeneralDilatedT, Initializer, PrecisionLike, PromoteDtypeFn
from jax.typing import ArrayLike, DTypeLike

from jaxconv.dispatch.implementations import ImplementationName
from jaxconv.nnx import arguments, rms_norm
from jaxconv.nnx import padding as flax_padding
from jaxconv.nnx.arguments import BIAS_INIT, KERNEL_INIT, NO_METADATA, Metadata
from jaxconv.nnx.batch import Batch
from jaxconv.ops import arrays
from jaxconv.spec import checks, formats
from jaxconv.spec.activation import ActivationLike, parse_activation
from jaxconv.spec.geometry import PADDING_MODES, Axis, PaddingMode
from jaxconv.spec.numerics import Numerics, check_numerics, operands_for

type Output = jax.Array | tuple[jax.Array, jax.Array]  # A pair with `return_prenorm`.

ROUNDING_STREAM = "rounding"


class CallOptions[Prenorm](TypedDict, total=False):
    residual: ArrayLike | None
    return_prenorm: Prenorm
    key: jax.Array | None


class ConvLayer(nnx.Module):
    """Holds a convolution's parameters and options. Its arguments are described in `Conv`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] | None = 1,
        *,
        padding: flax_padding.Padding = "SAME",
        input_dilation: int | Sequence[int] | None = 1,
        kernel_dilation: int | Sequence[int] | None = 1,
        feature_group_count: int = 1,
        use_bias: bool = True,
        mask: ArrayLike | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        kernel_init: Initializer = KERNEL_INIT,
        bias_init: Initializer = BIAS_INIT,
        conv_general_dilated: ConvGeneralDilatedT = jax.lax.conv_general_dilated,
        promote_dtype: PromoteDtypeFn = dtypes.promote_dtype,
        preferred_element_type: DTypeLike | None = None,
        rngs: nnx.Rngs,
        kernel_metadata: Metadata = NO_METADATA,
        bias_metadata: Metadata = NO_METADATA,
        padding_mode: PaddingMode | Sequence[PaddingMode] = "zeros",
        activation: ActivationLike = None,
        norm: rms_norm.RMSNorm | None = None,
        numerics: Numerics = Numerics(),
        workspace_limit: int | None = None,
        implementation: ImplementationName | None = None,
    ) -> None:
        self.in_features = checks.integer("in_features", in_features, least=1)
        self.out_features = checks.integer("out_features", out_features, least=1)
        self.feature_group_count = _groups(feature_group_count, in_features, out_features)
        self.kernel_size = arguments.kernel_size(kernel_size)
        rank = len(self.kernel_size)
        self.strides = arguments.steps("strides", strides, rank)
        self.input_dilation = arguments.steps("input_dilation", input_dilation, rank)
        self.kernel_dilation = arguments.steps("kernel_dilation", kernel_dilation, rank)
        self.padding = arguments.frozen(padding)
        self.padding_mode = tuple(
            checks.choice("padding_mode", each, PADDING_MODES)
            for each in arguments.per_axis("padding_mode", padding_mode, rank)
        )
        self._check_padding()
        arguments.check_hook(conv_general_dilated)
        self.precision = arguments.frozen(precision)
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.promote_dtype = promote_dtype
        self.preferred_element_type = preferred_element_type
        self.numerics = check_numerics(numerics)
        self._numerics("float32", None)  # Raises now if the two types contradict each other.
        parse_activation(activation)
        self.activation = arguments.frozen(activation)
        if norm is not None:
            rms_norm.check_fusable(norm, self.out_features, dtype)
        self.norm = norm
        self.workspace_limit = workspace_limit
        self.implementation = implementation
        self.deterministic = False

        features = (self.in_features, self.out_features)
        is_swapped = getattr(self, "transpose_kernel", False)  # Transposed layers have it.
        split, whole = features[::-1] if is_swapped else features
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
        """Sets the options that `nnx.view` passes.

        Args:
          deterministic: Whether to round to nearest in place of stochastic rounding.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def _check_padding(self) -> None:
        flax_padding.check(self.padding, self.padding_mode)

    def _operands(self, inputs: ArrayLike) -> tuple[Batch, jax.Array, jax.Array, jax.Array | None]:
        """Returns the batch axes, then the promoted x (with one batch axis), kernel and bias."""
        x, item_ndim = arrays.as_array("inputs", inputs), len(self.kernel_size) + 1
        if x.ndim < item_ndim or x.shape[-1] != self.in_features:
            raise ValueError(
                f"inputs has shape {x.shape}; pass any batch axes, one axis for each entry of "
                f"kernel_size={self.kernel_size}, and in_features={self.in_features} last."
            )
        batch = Batch(x.shape[:-item_ndim], item_ndim)
        kernel = self.kernel[...] if self.mask is None else self.kernel[...] * self.mask
        if self.use_bias and self.bias is None:
            raise ValueError("use_bias=True, but bias is None; set a Param, or use_bias=False.")
        bias = None if self.bias is None else self.bias[...]
        x, kernel, bias = self.promote_dtype((x, kernel, bias), dtype=self.dtype)
        return (
            batch,
            x.reshape(math.prod(batch.shape), *x.shape[-item_ndim:]),
            kernel,
            bias if self.use_bias else None,
        )

    def _axes(self, x: jax.Array) -> Sequence[Axis]:
        window, rank = self._window(), len(self.kernel_size)
        fields = (x.shape[1:-1], self.kernel_size, window["stride"], window["dilation"])
        modes = arguments.per_axis("padding_mode", self.padding_mode, rank)
        return [
            Axis(size, taps, step, spacing, mode=mode)
            for size, taps, step, spacing, mode in zip(*fields, modes, strict=True)
        ]

    def _window(self) -> dict[str, Any]:
        """Returns the options as they are now: like Flax's, they may be set at any time."""
        rank = len(self.kernel_size)
        return {
            "stride": arguments.steps("strides", self.strides, rank),
            "dilation": arguments.steps("kernel_dilation", self.kernel_dilation, rank),
            "groups": self.feature_group_count,
        }

    def _numerics(self, x_dtype: str, bias: jax.Array | None) -> Numerics:
        """Returns the numerics that give Flax's type: the sums', promoted with the bias's."""
        numerics, preferred = self.numerics, self.preferred_element_type
        sums = x_dtype if preferred is None else jnp.dtype(preferred).name
        if preferred is not None and numerics.out_dtype not in (None, sums):
            raise ValueError(
                f"preferred_element_type={sums!r} contradicts numerics.out_dtype="
                f"{numerics.out_dtype!r}; pass only one."
            )
        if not {x_dtype, sums} <= {*formats.FLOAT_DTYPES}:
            return numerics
        changes: dict[str, Any] = {"operands": operands_for(numerics, self.precision)}
        if numerics.out_dtype is None:
            added = sums if bias is None else formats.array_dtype("bias", bias)
            changes["out_dtype"] = sums if added == sums else formats.promote(sums, added)
            if preferred is not None and changes["out_dtype"] != sums:
                changes["round_sum"] = numerics.round_sum or sums
        return dataclasses.replace(numerics, **changes)

    def _options(
        self,
        batch: Batch,
        x: jax.Array,
        bias: jax.Array | None,
        residual: object,
        prenorm: bool,
        key: jax.Array | None,
    ) -> dict[str, Any]:
        """Returns the keyword arguments that the functions share. It may draw a key."""
        residual = batch.flatten("residual", residual)
        numerics = self._numerics(x.dtype.name, bias)
        if numerics.rounding == "stochastic":
            if self.deterministic:
                numerics = dataclasses.replace(numerics, rounding="nearest")
            elif key is None and self.rngs is not None:
                key = self.rngs()
        return self._window() | {
            "residual": residual,
            "return_prenorm": prenorm,
            "activation": self.activation,
            "norm": None if self.norm is None else rms_norm.as_fused(self.norm),
            "numerics": numerics,
            "key": key,
            "workspace_limit": self.workspace_limit,
            "implementation": self.implementation,
        }

    def _empty(self, x: jax.Array, sizes: Sequence[int], options: dict[str, Any]) -> Output:
        """Returns the result where some of its spatial `sizes` are not positive."""
        shape = (len(x), *(max(size, 0) for size in sizes), self.out_features)
        y = jnp.zeros(shape, options["numerics"].resolved(x.dtype.name, x.dtype.name).out_dtype)
        return (y, y) if options["return_prenorm"] else y


def base_arguments(given: Mapping[str, object]) -> dict[str, Any]:
    """Returns those of a subclass constructor's `locals()` that `ConvLayer` takes."""
    _, *names = inspect.signature(ConvLayer.__init__).parameters
    return {name: given[name] for name in names if name in given}


def _groups(count: object, in_features: int, out_features: int) -> int:
    groups = checks.integer("feature_group_count", count, least=1)
    if in_features % groups or out_features % groups:
        raise ValueError(
            f"feature_group_count={groups} does not divide both in_features={in_features} and "
            f"out_features={out_features}; pass a common divisor."
        )
    return groups


def _rounding_stream(rngs: nnx.Rngs) -> nnx.RngStream:
    if ROUNDING_STREAM not in rngs and "default" not in rngs:
        raise ValueError(
            f"rounding='stochastic' needs keys, but rngs has only the streams {list(rngs)}; pass "
            f"nnx.Rngs(seed), or add {ROUNDING_STREAM}=seed."
        )
    return rngs[ROUNDING_STREAM].fork()
