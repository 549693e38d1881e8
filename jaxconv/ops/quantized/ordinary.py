"""The ordinary convolution or contraction that a quantised call, or its derivative, is made of."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv.dispatch.request import Request
from jaxconv.numerics.arithmetic import Arrays
from jaxconv.ops import fused, fused_contraction
from jaxconv.spec import formats
from jaxconv.spec.contract import ContractSpec
from jaxconv.spec.numerics import Numerics, without_recipes
from jaxconv.spec.quantization.axes import Spec, axes_of

type Named = dict[str, jax.Array]

ADDENDS = ("bias", "residual", "c", "alpha", "beta")


def spec_for[S: Spec](named: Named, spec: S, **changes: object) -> S:
    """Returns the spec for these operands and any `ADDENDS`, with nothing after those."""
    dtypes = {name: each.dtype.name for name, each in named.items()}
    numerics = Numerics()
    if not formats.is_integer(dtypes["x"]):
        plain = without_recipes(spec.numerics).unrounded(spec.epilogue_dtype)
        numerics = dataclasses.replace(plain, **changes)  # type: ignore[arg-type]
    fields = {"x_dtype": dtypes["x"], "w_dtype": dtypes["w"], "has_own_numerics": True}
    fields["numerics"] = numerics.resolved(dtypes["x"], dtypes["w"])
    if isinstance(spec, ContractSpec):
        return spec.replace(**fields)  # type: ignore[return-value]
    return spec.without_epilogue().replace(  # type: ignore[return-value]
        bias_dtype=dtypes.get("bias"),
        residual_dtype=dtypes.get("residual"),
        residual_broadcasts=spec.residual_broadcasts if "residual" in named else (),
        **fields,
    )


def run(named: Named, spec: Spec, request: Request, **changes: object) -> jax.Array:
    """Returns the wide result for `spec_for`'s arguments."""
    return bind(named, spec_for(named, spec, **changes), request)


def bind(named: Named, spec: Spec, request: Request) -> jax.Array:
    if isinstance(spec, ContractSpec):
        return fused_contraction.run(dict(named), spec)
    return fused.run(*(named[name] for name in spec.operand_names), spec=spec, request=request)[0]


def with_every_pair(xs: Arrays, ws: Arrays, spec: Spec) -> tuple[Named, Spec]:
    """Returns the operands and spec of one call that sums each of `xs` with each of `ws`."""
    pairs = list(itertools.product(xs, ws))
    parts = dict(zip("xw", zip(*pairs, strict=True), strict=True))
    if len(pairs) == 1:
        return {"x": xs[0], "w": ws[0]}, spec
    if isinstance(spec, ContractSpec):
        problem = spec.sum.batched(len(pairs), {"x": 0, "w": 0})
        return {name: jnp.stack(each) for name, each in parts.items()}, spec.replace(sum=problem)

    def as_more_channels(name: str) -> jax.Array:
        own, shape = axes_of(spec, name), parts[name][0].shape
        split = [each.reshape(own.split_shape(shape)) for each in parts[name]]
        assert own.split is not None
        return lax.collapse(jnp.concatenate(split, own.summed[0]), own.split, own.split + 2)

    geometry = spec.geometry.replace(in_channels=len(pairs) * spec.geometry.in_channels)
    return {name: as_more_channels(name) for name in "xw"}, spec.replace(geometry=geometry)
