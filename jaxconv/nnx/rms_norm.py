"""`RMSNorm`, a replacement for `flax.nnx.RMSNorm`."""

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from flax.typing import Axes, Initializer, PromoteDtypeFn
from jax.typing import ArrayLike, DTypeLike

from jaxconv.dispatch.implementations import NormImplementationName
from jaxconv.nnx import arguments
from jaxconv.nnx.arguments import NO_METADATA, Metadata
from jaxconv.ops import arrays
from jaxconv.ops.norms.rms_norm import rms_norm
from jaxconv.spec import checks
from jaxconv.spec.activation import ActivationLike, parse_activation
from jaxconv.spec.norm import Norm


class RMSNorm(nnx.Module):
    """`flax.nnx.RMSNorm` over one axis, computed by `jaxconv.rms_norm`.

    A convolution layer fuses it if it is passed as `norm`. Arguments that are not listed here are
    Flax's.

    Args:
      reduction_axes, feature_axes: One axis, the same in both.
      axis_name, axis_index_groups: Refused unless None.
      use_fast_variance: With no mean to subtract, both values give one formula, as in Flax.
      clamp, activation, implementation: As for `jaxconv.rms_norm`.
    """

    def __init__(
        self,
        num_features: int,
        *,
        epsilon: float = 1e-6,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        use_scale: bool = True,
        scale_init: Initializer = nnx.initializers.ones,
        reduction_axes: Axes = -1,
        feature_axes: Axes = -1,
        axis_name: str | None = None,
        axis_index_groups: object = None,
        use_fast_variance: bool = True,
        promote_dtype: PromoteDtypeFn = dtypes.promote_dtype,
        rngs: nnx.Rngs,
        scale_metadata: Metadata = NO_METADATA,
        clamp: bool = False,
        activation: ActivationLike = None,
        implementation: NormImplementationName | None = None,
    ) -> None:
        for name, value in (("axis_name", axis_name), ("axis_index_groups", axis_index_groups)):
            if value is not None:
                raise NotImplementedError(
                    f"{name}={value!r} asks for a mean across devices; leave it out, or use "
                    "flax.nnx.RMSNorm."
                )
        parse_activation(activation)
        self.num_features = checks.integer("num_features", num_features, least=1)
        self.reduction_axes = _one_axis("reduction_axes", reduction_axes)
        self.feature_axes = _one_axis("feature_axes", feature_axes)
        self.epsilon = epsilon
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.use_scale = use_scale
        self.promote_dtype = promote_dtype
        self.clamp = checks.boolean("clamp", clamp)
        self.activation = arguments.frozen(activation)
        self.implementation = implementation
        self.scale: nnx.Param[jax.Array] | None = nnx.data(None)
        if use_scale:
            initial = scale_init(rngs.params(), (self.num_features,), param_dtype)
            self.scale = nnx.Param(initial, **scale_metadata)

    def __call__(self, x: ArrayLike, mask: None = None) -> jax.Array:
        """Returns x normalised and scaled. Flax's `mask` is refused unless None."""
        if mask is not None:
            raise NotImplementedError(
                "mask is given, but the mean is over every feature; leave it out, or use "
                "flax.nnx.RMSNorm."
            )
        scale = None if self.scale is None else self.scale[...]
        values, scale = self.promote_dtype((arrays.as_array("x", x), scale), dtype=self.dtype)
        axis = self._axis(values.shape)
        y = rms_norm(
            jnp.moveaxis(values, axis, -1),
            jnp.ones(self.num_features, values.dtype) if scale is None else scale,
            eps=self.epsilon,
            clamp=self.clamp,
            activation=self.activation,
            out_dtype=values.dtype,
            implementation=self.implementation,
        )
        return jnp.moveaxis(y, -1, axis)

    def _axis(self, shape: tuple[int, ...]) -> int:
        axis, ndim = self.reduction_axes, len(shape)
        if not -ndim <= axis < ndim or shape[axis] != self.num_features:
            raise ValueError(
                f"x has shape {shape}; pass num_features={self.num_features} values along axis "
                f"{axis}, or set reduction_axes and feature_axes to the axis that has them."
            )
        if self.use_scale and self.feature_axes not in (axis % ndim, axis % ndim - ndim):
            raise NotImplementedError(
                f"feature_axes={self.feature_axes} and reduction_axes={axis} are different axes "
                f"of x, which has shape {shape}; pass the same axis, or use flax.nnx.RMSNorm."
            )
        return axis


def _one_axis(name: str, axes: object) -> int:
    match arguments.frozen(axes):
        case int(axis) | (int(axis),):
            return axis
    raise NotImplementedError(
        f"{name}={axes!r} is not one axis; reshape x so that one holds the features, or use "
        "flax.nnx.RMSNorm."
    )


def check_fusable(norm: object, out_features: int, dtype: DTypeLike | None) -> None:
    """Raises unless a convolution can fuse the norm, whose own options it would ignore."""
    if not isinstance(norm, RMSNorm):
        kind = f"{type(norm).__module__}.{type(norm).__name__}"
        raise TypeError(f"norm is a {kind}; pass jaxconv.nnx.RMSNorm({out_features}, rngs=rngs).")
    if norm.num_features != out_features:
        raise ValueError(
            f"norm has num_features={norm.num_features}; pass one with the layer's out_features, "
            f"{out_features}."
        )
    defaults = {
        "dtype": dtype if norm.dtype is not None else None,
        "promote_dtype": dtypes.promote_dtype,
        "reduction_axes": -1,
        "feature_axes": -1,
        "activation": None,
        "implementation": None,
    }
    for name, default in defaults.items():
        if (value := getattr(norm, name)) != default:
            raise ValueError(
                f"norm has {name}={value!r}, but a fused norm is over the last axis and follows "
                "the convolution's options; leave it out of the norm."
            )


def as_fused(norm: RMSNorm) -> Norm:
    scale = jnp.ones(norm.num_features, "float32") if norm.scale is None else norm.scale[...]
    return Norm(jnp.asarray(scale, norm.dtype), norm.epsilon, norm.clamp)
