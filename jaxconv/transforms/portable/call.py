"""A primitive that holds a jaxpr, and makes it portable only when it is run or lowered.

JAX's derivatives add cotangents, and sum over broadcasts, in the backend's own arithmetic. So each
rule here transforms the plain jaxpr, and holds the outcome in the same primitive. Those sums are
then made portable with all the rest.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxconv.numerics.arithmetic import Arrays, BatchDims
from jaxconv.transforms.portable import derivatives, evaluator
from jaxconv.transforms.portable.step import is_complex, is_float

type Chosen = dict[int, Any]  # Some operands or results, by their positions.


def portably[T](function: Callable[..., T], *arguments: Any) -> T:
    """Returns `function(*arguments)`, with fixed bits. The function may close over no tracer."""
    with derivatives.fixed():
        jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
    flat = portable_p.bind(*jax.tree.leaves(arguments), jaxpr=jaxpr)
    return jax.tree.unflatten(jax.tree.structure(results), flat)


def _run(jaxpr: Jaxpr, operands: Chosen) -> Chosen:
    return dict(enumerate(jaxpr_as_fun(jaxpr)(*(operands[i] for i in range(len(operands))))))


def _split(values: Sequence[Any], is_first: Sequence[bool]) -> tuple[Chosen, Chosen]:
    first = {i: each for i, each in enumerate(values) if is_first[i]}
    return first, {i: each for i, each in enumerate(values) if i not in first}


def _jvp(primals: Arrays, tangents: Arrays, *, jaxpr: Jaxpr) -> tuple[Arrays, list[Any]]:
    is_varied = [not isinstance(each, ad.Zero) for each in tangents]
    has_tangent = [is_float(each) or is_complex(each) for each in jaxpr.out_avals]

    def linearized(varied: Chosen, fixed: Chosen) -> Any:
        def of_varied(varied: Chosen) -> tuple[Chosen, Chosen]:
            return _split(list(_run(jaxpr, varied | fixed).values()), has_tangent)

        return jax.linearize(of_varied, varied, has_aux=True)

    inexact, linear, others = portably(linearized, *_split(primals, is_varied))
    found = portably(lambda linear, given: linear(given), linear, _split(tangents, is_varied)[0])
    results = [(inexact | others)[i] for i in range(len(has_tangent))]
    zeros = (ad.Zero(each.to_tangent_aval()) for each in jaxpr.out_avals)
    return results, [found.get(i, zero) for i, zero in enumerate(zeros)]


def _transpose(cotangents: Arrays, *operands: Any, jaxpr: Jaxpr) -> list[jax.Array | None]:
    linear, known = _split(operands, list(map(ad.is_undefined_primal, operands)))
    given, _ = _split(cotangents, [not isinstance(each, ad.Zero) for each in cotangents])

    def transposed(known: Chosen, given: Chosen) -> Chosen:
        def of_linear(values: Chosen) -> Chosen:
            return {i: each for i, each in _run(jaxpr, known | values).items() if i in given}

        types = {i: each.aval for i, each in linear.items()}
        return jax.linear_transpose(of_linear, types)(given)[0]

    return list(map(portably(transposed, known, given).get, range(len(operands))))


def _batch(axis: Any, operands: Arrays, dims: BatchDims, *, jaxpr: Jaxpr) -> tuple[Arrays, Any]:
    is_named = any(getattr(effect, "name", None) == axis.name for effect in jaxpr.effects)
    if not is_named and all(dim is None for dim in dims):
        return portable_p.bind(*operands, jaxpr=jaxpr), [None] * len(jaxpr.out_avals)
    mapped = jax.vmap(
        jaxpr_as_fun(jaxpr),
        tuple(dims),
        axis_name=axis.name,
        axis_size=axis.size,
        spmd_axis_name=axis.spmd_name,
    )
    return portably(mapped, *operands), [0] * len(jaxpr.out_avals)


def _lowered(*operands: jax.Array, jaxpr: Jaxpr) -> Arrays:
    # The barrier keeps XLA from skipping the caller's rounding of an operand.
    given = (lax.optimization_barrier(each) if is_float(each) else each for each in operands)
    return evaluator.evaluate(jaxpr, *given)


def _run_eagerly(*operands: jax.Array, jaxpr: Jaxpr) -> Arrays:
    def typed(array: jax.Array, wanted: ShapedArray) -> jax.Array:
        if not wanted.weak_type:
            return array
        options = {"new_dtype": wanted.dtype, "weak_type": True, "sharding": None}
        return lax.convert_element_type_p.bind(array, **options)

    return list(map(typed, evaluator.evaluate(jaxpr, *operands), jaxpr.out_avals))


portable_p = Primitive("jaxconv_portable")
portable_p.multiple_results = True
portable_p.def_impl(_run_eagerly)
portable_p.def_effectful_abstract_eval(lambda *_, jaxpr: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(portable_p, mlir.lower_fun(_lowered))
ad.primitive_jvps[portable_p] = _jvp
ad.primitive_transposes[portable_p] = _transpose
batching.fancy_primitive_batchers[portable_p] = _batch
