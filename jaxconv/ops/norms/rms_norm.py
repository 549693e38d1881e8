"""`rms_norm`: RMS normalisation over channels, with a fused activation."""

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxconv.dispatch.implementations import NORM_IMPLEMENTATIONS, NormImplementationName
from jaxconv.dispatch.request import Request
from jaxconv.ops import arrays
from jaxconv.ops.norms import fused
from jaxconv.spec.activation import ActivationLike
from jaxconv.spec.layout import LayoutName
from jaxconv.spec.norm import build_rms_norm_spec
from jaxconv.spec.numerics import Numerics


def rms_norm(
    x: ArrayLike,
    gamma: ArrayLike,
    *,
    eps: float = 1e-8,
    clamp: bool = False,
    activation: ActivationLike = None,
    layout: LayoutName = "channels_last",
    out_dtype: DTypeLike | None = None,
    implementation: NormImplementationName | None = None,
    numerics: Numerics = Numerics(),
) -> jax.Array:
    """Normalises over channels: activation(x / sqrt(mean(x**2) + eps) * gamma).

    It computes in float32 (float64 if x or gamma is), and rounds once, to nearest.

    Args:
      x: (..., C), or (N, C, ...) if channels-first, of any floating-point type.
      gamma: (C,).
      eps: A Python number.
      clamp: Use x / max(norm(x), eps) * sqrt(C) * gamma instead, as Wan does with eps=1e-12.
      activation: As for `conv`.
      layout: "channels_last" or "channels_first".
      out_dtype: Any floating-point type. By default x's, or float32 if that is fp8.
      implementation: "reference", "xla", "pallas", or None for the best one known to be right.
      numerics: A portable `accumulate` gives the same bits on every backend.

    Raises:
      ValueError, TypeError: An argument is wrong.
      NotImplementedError: The implementation cannot run this call.
    """
    x, gamma = arrays.as_operand("x", x), arrays.as_operand("gamma", gamma)
    options = {"eps": eps, "clamp": clamp, "activation": activation, "layout": layout}
    spec = build_rms_norm_spec(x, gamma, out_dtype=out_dtype, numerics=numerics, **options)
    arrays.require_x64_for(out_dtype=spec.out_dtype)
    request = Request.parse(implementation, NORM_IMPLEMENTATIONS)
    return fused.run(x, gamma, spec=spec, request=request)
