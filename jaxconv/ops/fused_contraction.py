"""The contraction with its epilogue as one primitive."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from jaxconv.numerics import arithmetic, placement
from jaxconv.ops import bilinear, primitive
from jaxconv.sharding import explicit, shards, signature
from jaxconv.sharding.lowering import Sharded
from jaxconv.spec.contract import ContractSpec
from jaxconv.sums import contract


def bind(arrays: dict[str, jax.Array], spec: ContractSpec) -> jax.Array:
    """`arrays` has any of the keyword arguments of `sums.contract.contract`."""
    return contract_p.bind(*arrays.values(), names=tuple(arrays), spec=spec)


def _compute(*arrays: jax.Array, names: tuple[str, ...], spec: ContractSpec, platform: str) -> Any:
    return contract.contract(spec, platform, **dict(zip(names, arrays, strict=True)))


def _sharded(names: tuple[str, ...], spec: ContractSpec) -> Sharded:
    on_shard = functools.partial(shards.contraction, names=names, spec=spec)
    return Sharded(signature.of_contraction(names, spec), on_shard)


contract_p = primitive.define("jaxconv_contract", _compute, _sharded)


@contract_p.def_abstract_eval
def _abstract_eval(*types: Any, names: tuple[str, ...], spec: ContractSpec) -> Any:
    results = [(spec.out_shape, spec.numerics.out_dtype)]
    return explicit.result_types(signature.of_contraction(names, spec), types, results)[0]


def _tangent_terms(
    primals: dict[str, jax.Array], tangents: dict[str, jax.Array], y: Any, whole: ContractSpec
) -> list[jax.Array]:
    """What each tangent adds to step 5. `tangents` holds only those that are not zero."""
    ops, wide = arithmetic.for_numerics(whole.numerics), whole.epilogue_dtype
    plain = whole.replace(conjugate=(False, False))

    def unless_zero(scalar: str, array: jax.Array) -> jax.Array:
        """A zero scalar keeps an array's NaNs out of the derivatives too."""
        if scalar not in primals:
            return array
        masked = jnp.where(ops.comparable(primals[scalar]) == 0, 0, ops.convert(array, wide))
        return ops.convert(masked, array.dtype.name)

    def scaled(scalar: str, array: jax.Array) -> jax.Array:
        return ops.multiply(array, primals[scalar]) if scalar in primals else array

    terms = []
    for name, tangent in tangents.items():
        if name in ("x", "w"):
            arrays = primals | {name: tangent}
            x, w = (
                unless_zero("alpha", arrays[operand].conj() if conjugated else arrays[operand])
                for operand, conjugated in zip("xw", whole.conjugate, strict=True)
            )
            terms.append(scaled("alpha", bilinear.tangent_sums(x, w, name, plain)))
        elif name == "c":
            terms.append(scaled("beta", unless_zero("beta", ops.convert_tangent(tangent, wide))))
        elif name == "beta":
            terms.append(bilinear.spread(tangent, (), ops.convert(primals["c"], wide), y, whole))
        elif "x" in primals:
            bare = whole.replace(numerics=whole.numerics.unrounded(wide))
            sums = bind({"x": primals["x"], "w": primals["w"]}, bare)
            terms.append(bilinear.spread(tangent, (), sums, y, whole))
    return terms


def _jvp(primals: Any, tangents: Any, *, names: tuple[str, ...], spec: ContractSpec) -> Any:
    arrays, ops = dict(zip(names, primals, strict=True)), arithmetic.for_numerics(spec.numerics)
    nonzero = {
        name: t for name, t in zip(names, tangents, strict=True) if not isinstance(t, ad.Zero)
    }
    y = bind(arrays, spec)
    terms = _tangent_terms(arrays, nonzero, jax.typeof(y), spec.replace(every=None))
    if not terms:
        return y, jnp.zeros_like(y)
    tangent = functools.reduce(ops.add, terms)
    if spec.every is not None:
        # Not a strided slice, whose transpose XLA's partitioner gets wrong.
        places = jnp.arange(y.size) * min(spec.every, tangent.size)
        tangent = tangent.ravel().at[places].get(mode="promise_in_bounds", unique_indices=True)
    return y, ops.convert_tangent(placement.like(tangent, jax.typeof(y)), spec.numerics.out_dtype)


def _batch(arrays: Any, dims: Any, *, names: tuple[str, ...], spec: ContractSpec) -> Any:
    mapped = {name for name, dim in zip(names, dims, strict=True) if dim is not None}
    # Scalars serve a whole call, and samples and random bits are counted within one.
    if mapped & {"alpha", "beta"} or "key" in names or spec.every is not None:
        return primitive.batch_by_loop(contract_p, arrays, dims, {"names": names, "spec": spec})
    named, axes = (dict(zip(names, each, strict=True)) for each in (arrays, dims))
    size = primitive.mapped_size(arrays, dims)
    if "c" in named:
        c = arithmetic.for_numerics(spec.numerics).convert(named["c"], spec.epilogue_dtype)
        named["c"] = batching.bdim_at_front(c, axes.pop("c"), size)
    return bind(named, spec.replace(sum=spec.sum.batched(size, axes | {"y": 0}))), 0


ad.primitive_jvps[contract_p] = _jvp
batching.primitive_batchers[contract_p] = _batch
