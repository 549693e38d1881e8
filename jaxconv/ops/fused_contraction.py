"""The primitive for a contraction and its epilogue."""

import functools

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import ad, batching

from jaxconv.numerics import arithmetic, placement
from jaxconv.numerics.arithmetic import Arrays, BatchDims
from jaxconv.ops import bilinear, primitive
from jaxconv.sharding import explicit, shards, signature
from jaxconv.sharding.lowering import Sharded
from jaxconv.spec.contract import ContractSpec
from jaxconv.sums import contract


def bind(arrays: dict[str, jax.Array], spec: ContractSpec) -> jax.Array:
    """Binds the primitive. The keys of `arrays` are keywords of `sums.contract.contract`."""
    return contract_p.bind(*arrays.values(), names=tuple(arrays), spec=spec)


def _compute(
    *arrays: jax.Array, names: tuple[str, ...], spec: ContractSpec, platform: str
) -> jax.Array:
    return contract.contract(spec, platform, **dict(zip(names, arrays, strict=True)))


def _sharded(names: tuple[str, ...], spec: ContractSpec) -> Sharded:
    on_shard = functools.partial(shards.contraction, names=names, spec=spec)
    return Sharded(signature.of_contraction(names, spec), on_shard)


def _abstract_eval(
    *types: ShapedArray, names: tuple[str, ...], spec: ContractSpec
) -> primitive.Typed:
    results = [(spec.out_shape, spec.numerics.out_dtype)]
    (y,) = explicit.result_types(signature.of_contraction(names, spec), types, results)
    return y, frozenset()


def _tangent_terms(
    primals: dict[str, jax.Array],
    tangents: dict[str, jax.Array],
    y: ShapedArray,
    whole: ContractSpec,
) -> list[jax.Array]:
    """Returns the term that each of the nonzero `tangents` adds to the result's tangent."""
    ops, wide = arithmetic.for_numerics(whole.numerics), whole.epilogue_dtype
    plain = whole.replace(conjugate=(False, False))

    def unless_zero(scalar: str, array: jax.Array) -> jax.Array:
        """Returns zeros if the scalar is zero, to keep the array's NaNs out of derivatives."""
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


def _jvp(
    primals: Arrays, tangents: Arrays, *, names: tuple[str, ...], spec: ContractSpec
) -> primitive.WithTangents:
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


def _batch(
    arrays: Arrays, dims: BatchDims, *, names: tuple[str, ...], spec: ContractSpec
) -> primitive.Batched:
    named, axes = dict(zip(names, arrays, strict=True)), dict(zip(names, dims, strict=True))
    mapped = {name for name, dim in axes.items() if dim is not None}
    # Scalars, sampled outputs and random bits all belong to one call, so these must loop.
    if mapped & {"alpha", "beta"} or "key" in names or spec.every is not None:
        return primitive.batch_by_loop(contract_p, arrays, dims, {"names": names, "spec": spec})
    size = arithmetic.mapped_size(arrays, dims)
    if "c" in named:
        c = arithmetic.for_numerics(spec.numerics).convert(named["c"], spec.epilogue_dtype)
        named["c"] = batching.bdim_at_front(c, axes.pop("c"), size)
    return bind(named, spec.replace(sum=spec.sum.batched(size, axes | {"y": 0}))), 0


contract_p = primitive.define("jaxconv_contract", _compute, _sharded, _abstract_eval, _jvp, _batch)
