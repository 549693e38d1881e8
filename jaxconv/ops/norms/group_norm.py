"""`group_norm`, which is also layer norm and instance norm."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxconv.dispatch.request import Request
from jaxconv.ops import arrays
from jaxconv.ops.norms import fused
from jaxconv.spec.activation import ActivationLike
from jaxconv.spec.layout import LayoutName
from jaxconv.spec.norm import build_group_norm_spec
from jaxconv.spec.numerics import Numerics


def group_norm(
    x: ArrayLike,
    gamma: ArrayLike | None,
    beta: ArrayLike | None,
    *,
    groups: int,
    eps: float = 1e-5,
    activation: ActivationLike = None,
    layout: LayoutName = "channels_last",
    axes: int | Sequence[int] | None = None,
    numerics: Numerics = Numerics(),
) -> jax.Array:
    """Normalises groups of channels: activation((x - mean) / sqrt(variance + eps) * gamma + beta).

    It computes in float32 (float64 if an array is), and rounds once, to nearest. A mean that is
    large beside the spread costs it little accuracy.

    Args:
      x: (N, *S, C), or (N, C, *S) if channels-first, of any floating-point type.
      gamma, beta: (C,), or None for ones and for zeros.
      groups: How many groups the channels form. C gives instance norm.
      eps: A Python number.
      activation: As for `conv`.
      layout: "channels_last" or "channels_first".
      axes: The axes that a group spans, beside its channels. By default they are all the spatial
        ones. `axes=()` with `groups=1` gives layer norm, and (2, 3) treats each frame apart.
      numerics: Its `out_dtype` is the result's type: by default x's, or float32 if that is fp8. A
        portable `accumulate` gives the same bits on every backend.

    Raises:
      ValueError, TypeError: An argument is wrong.
    """
    given = {"x": x, "gamma": gamma, "beta": beta}
    named = {k: arrays.as_operand(k, v) for k, v in given.items() if v is not None or k == "x"}
    spec = build_group_norm_spec(
        *map(named.get, given),
        groups=groups,
        eps=eps,
        activation=activation,
        layout=layout,
        axes=axes,
        numerics=numerics,
    )
    arrays.require_x64_for(out_dtype=spec.out_dtype)
    if gamma is None:
        named["gamma"] = jnp.ones(spec.norm.channels, spec.norm.gamma_dtype)
    operands = (named[name] for name in spec.operand_names)
    return fused.run(*operands, spec=spec, request=Request())
