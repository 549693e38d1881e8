"""`explain`: which implementation a convolution would use, and why."""

import dataclasses
from typing import Any, Literal, get_args

import jax
from jax.typing import ArrayLike

from jaxconv.dispatch import advice, passes
from jaxconv.dispatch import target as targets
from jaxconv.dispatch.implementations import IMPLEMENTATIONS
from jaxconv.dispatch.request import Request
from jaxconv.ops import arrays, call
from jaxconv.ops.causal_conv import causal_conv, causal_conv_transpose
from jaxconv.ops.conv import conv
from jaxconv.ops.conv_transpose import conv_transpose
from jaxconv.ops.packing import PackedWeights
from jaxconv.ops.quantized import arguments
from jaxconv.ops.quantized import call as quantized
from jaxconv.ops.quantized.arguments import Output
from jaxconv.ops.quantized.array import Quantized
from jaxconv.spec import checks, conv_arguments, formats, stream
from jaxconv.spec.formats import Shaped
from jaxconv.spec.numerics import in_readable_type
from jaxconv.spec.plan import Plan
from jaxconv.spec.target import EXPORTED

type PlatformName = Literal["cpu", "cuda", "rocm", "tpu"]

_OPS = {
    "conv": conv,
    "conv_transpose": conv_transpose,
    "causal_conv": causal_conv,
    "causal_conv_transpose": causal_conv_transpose,
}


@dataclasses.dataclass(frozen=True)
class Explanation:
    """How a convolution would run. `str` gives a readable summary.

    Attributes:
      implementation: The one that would run, or None if the call would be refused.
      plan: How it would run: `method`, `tile`, `workspace_bytes`, `extra_passes`, `cost` and
        `arithmetic`.
      why_not: For each other implementation, why it would not run.
      faster: What would make it faster on a GPU or TPU.
    """

    implementation: str | None
    platform: str
    out_shape: tuple[int, ...]
    out_dtype: str
    flops: int
    plan: Plan | None
    why_not: dict[str, str]
    faster: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = [f"output: {self.out_dtype}{list(self.out_shape)}, {self.flops:,} FLOPs"]
        if self.plan is None:
            lines.append(f"refused on {self.platform}")
        else:
            lines += [
                f"{self.implementation} on {self.platform}: {self.plan.method}",
                f"  arithmetic: {self.plan.arithmetic}",
                f"  tile (N, *S, C): {self.plan.tile}",
                f"  workspace: at most {self.plan.workspace_bytes:,} bytes",
                *(f"  extra pass over {work}" for work in self.plan.extra_passes),
            ]
            if self.plan.cost:
                lines.append(f"  model, not a measurement: {self.plan.cost}")
        lines += [f"faster: {each}" for each in self.faster]
        return "\n".join(lines + [f"not {name}: {why}" for name, why in self.why_not.items()])


def explain(
    x: ArrayLike | Shaped | Quantized,
    w: ArrayLike | Shaped | Quantized | PackedWeights,
    bias: ArrayLike | Shaped | None = None,
    *,
    op: conv_arguments.OpName = "conv",
    platform: PlatformName | None = None,
    for_export: bool = False,
    **options: Any,
) -> Explanation:
    """Returns which implementation would run, how, and why not the others. Runs nothing.

    Args:
      x, w, bias: As for `conv`. Any array may be a `jax.ShapeDtypeStruct`.
      op: "conv", "conv_transpose", "causal_conv" or "causal_conv_transpose".
      platform: "cpu", "cuda", "rocm" or "tpu". By default, where x is, or else JAX's default.
      for_export: Whether to explain the call as `jax.export` would lower it.
      **options: That function's keyword arguments.
    """
    call.check_keywords(_OPS[checks.choice("op", op, _OPS)], options)
    requested = Request.parse(options.get("implementation"), IMPLEMENTATIONS)
    if checks.boolean("for_export", for_export):
        requested = dataclasses.replace(requested, why_portable=EXPORTED)
    builder = conv_arguments.BUILDERS[op]
    operands, spec = call.check(builder, _shaped, x=x, w=w, bias=bias, **options)
    out_dtype = spec.numerics.out_dtype
    if spec.geometry.is_symbolic:
        raise ValueError(
            f"The result has the symbolic shape {spec.out_shape}, and a plan counts bytes; pass "
            "the sizes that you expect, and for_export=True."
        )
    if options.get("segment_ids") is not None:
        spec = stream.with_windows_apart(spec)
    flops, spec = spec.geometry.flops, spec.replace(numerics=in_readable_type(spec.numerics))
    if arguments.is_quantized(operands[:2], spec.numerics, requantize := options.get("requantize")):
        spec = quantized.spec_of_sums({"x": operands.x, "w": operands.w}, spec)
        output = Output.parse(requantize, spec, _shaped_or_array)
        out_dtype = output.recipe.dtype if output else out_dtype
    if platform is not None:
        where: str = checks.choice("platform", platform, get_args(PlatformName.__value__))
    elif isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer):
        where = targets.platform_of(next(iter(x.devices())))
    else:
        where = targets.default_platform()
    chosen, target = requested.resolve(IMPLEMENTATIONS, spec, where)
    if interpreter := targets.current_interpreter.value:
        target = dataclasses.replace(target, interpreter=interpreter)

    why_not = {}
    for name, implementation in IMPLEMENTATIONS.items():
        reason = implementation.why_unsupported(spec, target)
        if reason is None and name != chosen and requested.name:
            reason = f"{chosen!r} was asked for"
        elif reason is None and name != chosen:
            reason = implementation.why_not_default(spec, target, False)
            reason = reason or IMPLEMENTATIONS[chosen].why_default
        if reason is not None:
            why_not[name] = reason
    runs = chosen not in why_not
    plan = passes.plan(IMPLEMENTATIONS[chosen], spec, target) if runs else None
    if plan and not plan.arithmetic:
        types = " by ".join(spec.operand_formats)
        plan = dataclasses.replace(plan, arithmetic=f"{types}, {spec.numerics.accumulator} sums")
    if plan and chosen == "xla" and advice.is_widened(spec, where):
        plan = dataclasses.replace(plan, arithmetic=f"{plan.arithmetic}, for which XLA widens them")
    return Explanation(
        chosen if runs else None,
        where,
        spec.out_shape,
        out_dtype,
        flops,
        plan,
        why_not,
        advice.for_call(spec, where, chosen) if runs else (),
    )


def _shaped(name: str, value: object) -> Shaped:
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        dtype = jax.dtypes.canonicalize_dtype(value.dtype)
        is_fp6 = dtype.name in formats.FP6_DTYPES
        return jax.ShapeDtypeStruct(value.shape, formats.read_as(dtype.name) if is_fp6 else dtype)
    return arrays.as_array(name, value)


def _shaped_or_array(name: str, value: object) -> Shaped:
    return value if isinstance(value, jax.ShapeDtypeStruct) else arrays.as_readable(name, value)
