"""The primitive for a contraction and its epilogue."""

import functools
from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxconv.dispatch.request import Request
from jaxconv.numerics import arithmetic, epilogue, placement
from jaxconv.numerics.arithmetic import Arrays, BatchDims
from jaxconv.ops import bilinear, primitive
from jaxconv.ops.round_to import store
from jaxconv.ops.rules import batching, checkpoint, mapped, transposition
from jaxconv.ops.rules.mapped import NO_VMAP, Items
from jaxconv.sharding import explicit, shards, signature
from jaxconv.sharding.lowering import Sharded
from jaxconv.spec import formats
from jaxconv.spec.contract import ContractSpec
from jaxconv.sums import contract, sampling


@functools.partial(jax.jit, static_argnums=1)
def run(operands: dict[str, jax.Array], spec: ContractSpec) -> jax.Array:
    """Returns the result of a checked call. `bind` names the operands."""
    for name in operands.keys() & {"x", "w"}:  # Drops the axes that only broadcast.
        operands[name] = operands[name].reshape(spec.type_of(name)[0])
    aligned = primitive.aligned([*operands.values()], signature.of_contraction([*operands], spec))
    return bind(dict(zip(operands, aligned, strict=True)), spec)


def bind(arrays: dict[str, jax.Array], spec: ContractSpec) -> jax.Array:
    """Binds the primitive. The keys of `arrays` are keywords of `sums.contract.contract`."""
    return contract_p.bind(*arrays.values(), names=tuple(arrays), spec=spec)


def _compute(
    *arrays: jax.Array, names: tuple[str, ...], spec: ContractSpec, request: Request, platform: str
) -> jax.Array:
    kernel = request.contraction_kernel(spec, platform)
    return contract.contract(spec, platform, kernel, **dict(zip(names, arrays, strict=True)))


def _sharded(names: tuple[str, ...], spec: ContractSpec, request: Request) -> Sharded:
    on_shard = functools.partial(shards.contraction, names=names, spec=spec)
    return Sharded(signature.of_contraction(names, spec), on_shard)


def _abstract_eval(
    *types: ShapedArray, names: tuple[str, ...], spec: ContractSpec
) -> primitive.Typed:
    results = [(spec.out_shape, spec.numerics.out_dtype)]
    (y,) = explicit.result_types(signature.of_contraction(names, spec), types, results)
    return y, frozenset()


def _sums(arrays: dict[str, jax.Array], spec: ContractSpec) -> jax.Array:
    """Returns the sums that alpha multiplies."""
    bare = spec.replace(numerics=spec.numerics.unrounded(spec.epilogue_dtype))
    return bind({"x": arrays["x"], "w": arrays["w"]}, bare)


def _tangent_terms(
    primals: dict[str, jax.Array],
    tangents: dict[str, jax.Array],
    y: ShapedArray,
    whole: ContractSpec,
    items: Items,
) -> list[jax.Array]:
    """Returns the term that each of the nonzero `tangents` adds to the result's tangent."""
    ops, wide = arithmetic.for_numerics(whole.numerics), whole.epilogue_dtype
    plain, rounded = whole.replace(conjugate=(False, False)), whole.numerics.cotangents
    known = wide if "alpha" in primals else whole.numerics.out_dtype
    narrow = bilinear.narrow_dtype(whole, formats.after_rounding(known, rounded))

    def unless_zero(scalar: str, array: jax.Array) -> jax.Array:
        """Returns zeros if the scalar is zero, to keep the array's NaNs out of derivatives."""
        if scalar not in primals:
            return array
        masked = jnp.where(ops.comparable(primals[scalar]) == 0, 0, ops.convert(array, wide))
        return ops.convert(masked, array.dtype.name)

    def scaled(scalar: str, array: jax.Array) -> jax.Array:
        if scalar not in primals:
            return array
        return ops.multiply(unless_zero(scalar, array), primals[scalar])

    terms = []
    for name, tangent in tangents.items():
        if name in ("x", "w"):
            other = "w" if name == "x" else "x"
            factor = items.repeated(unless_zero("alpha", primals[other]), "x", "w", "alpha")
            arrays = {name: tangent, other: factor}
            x, w = (
                arrays[operand].conj() if conjugated else arrays[operand]
                for operand, conjugated in zip("xw", whole.conjugate, strict=True)
            )
            sums = bilinear.tangent_sums(x, w, name, plain, narrow=narrow)
            terms.append(scaled("alpha", arithmetic.with_rounded_cotangent(sums, rounded, known)))
        elif name == "c":
            term = ops.convert_tangent(tangent, wide)
            if whole.numerics.is_portable and items.sharing("c"):
                one = items.repeated(jnp.ones((), wide), "c")
                term = bilinear.spread(term, whole.sum.y, one, y, whole)
            terms.append(scaled("beta", term))
        elif name == "beta":
            c = items.repeated(ops.convert(primals["c"], wide), "beta", "c")
            terms.append(bilinear.spread(tangent, (), c, y, whole))
        elif "x" in primals:
            sums = items.repeated(_sums(primals, whole), "alpha", "x", "w")
            terms.append(bilinear.spread(tangent, (), sums, y, whole))
    return terms


def _jvp(
    primals: Arrays,
    tangents: Arrays,
    *,
    names: tuple[str, ...],
    spec: ContractSpec,
    items: Items = NO_VMAP,
) -> primitive.WithTangents:
    arrays, ops = dict(zip(names, primals, strict=True)), arithmetic.for_numerics(spec.numerics)
    nonzero = {
        name: t for name, t in zip(names, tangents, strict=True) if not isinstance(t, ad.Zero)
    }
    y = bind(arrays, spec)
    terms = _tangent_terms(arrays, nonzero, jax.typeof(y), spec.replace(every=None), items)
    if not terms:
        return y, jnp.zeros_like(y)
    tangent = functools.reduce(ops.add, terms)
    if spec.every is not None:
        tangent = sampling.every_nth(tangent, spec.every)
    return y, ops.convert_tangent(placement.like(tangent, jax.typeof(y)), spec.numerics.out_dtype)


def _for_items(
    arrays: Arrays, dims: BatchDims, *, names: tuple[str, ...], spec: ContractSpec
) -> Arrays:
    """Returns the result of each item of a `vmap`, along a new first axis."""
    # Samples belong to one call, and the sums of all the items would take more than a limit.
    if spec.every is not None or spec.workspace_limit is not None or "x" not in names:
        return [batching.by_loop(contract_p, arrays, dims, {"names": names, "spec": spec})]

    def unfused(*operands: jax.Array) -> Arrays:
        named = dict(zip(names, operands, strict=True))
        alpha, beta, c, key = map(named.get, ("alpha", "beta", "c", "key"))
        value = epilogue.scale_and_add(_sums(named, spec), alpha, beta, c, spec.numerics)
        return [store(value, key, spec.numerics)]

    return jax.vmap(unfused, tuple(dims))(*arrays)


def _batch(
    arrays: Arrays, dims: BatchDims, *, names: tuple[str, ...], spec: ContractSpec
) -> primitive.Batched:
    named, axes = dict(zip(names, arrays, strict=True)), dict(zip(names, dims, strict=True))
    varied = {name for name, dim in axes.items() if dim is not None}
    has_own_c = varied - {"x", "w"} == {"c"} & {*names}
    if not (varied & {"x", "w"} and has_own_c) or "key" in names or spec.every is not None:
        return mapped.bind(_RULES, arrays, dims, names=names, spec=spec)[0], 0
    if "c" in named:
        c = arithmetic.for_numerics(spec.numerics).convert(named["c"], spec.epilogue_dtype)
        named["c"] = jnp.moveaxis(c, axes["c"] or 0, 0)
    operands = {name: axes[name] for name in "xw"}
    problem = spec.sum.batched(arithmetic.mapped_size(arrays, dims), operands | {"y": 0})
    return bind(named, spec.replace(sum=problem)), 0


def check_linear(linear: Collection[str]) -> None:
    """Raises unless the contraction is linear in the operands with these names."""
    for factors in ({"alpha": "alpha", "x": "a", "w": "b"}, {"beta": "beta", "c": "c"}):
        transposition.check_factors("This contraction", linear, factors)


def _check_linear(positions: Collection[int], *, names: tuple[str, ...], **_: object) -> None:
    check_linear([names[position] for position in positions])


contract_p = primitive.define("jaxconv_contract", _compute, _sharded, _abstract_eval, _jvp, _batch)
_RULES = mapped.Rules(
    lambda *arrays, **params: [contract_p.bind(*arrays, **params)],
    _jvp,
    _for_items,
    lambda names, **_: names,
    _check_linear,
    contract_p,
)
transposition.register(contract_p, _check_linear)
checkpoint.register(contract_p, lambda spec, **_: spec)
