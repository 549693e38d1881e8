"""Runs a function of `Double`s from any JAX program, whether or not 64-bit mode is on.

Its primitive has no derivative. Callers give their own.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxconv.numerics import placement
from jaxconv.numerics.portable.double import Double
from jaxconv.numerics.portable.machines import Hardware, Integers, Machine

type Arrays = Sequence[jax.Array]
type Body = Callable[..., Arrays]
type Static = tuple[tuple[str, Any], ...]

# The others, such as a TPU, only approximate float64.
_HAS_FLOAT64 = ("cpu", "cuda", "rocm")


def call(body: Body, arrays: Arrays, results: Sequence[ShapedArray], **static: Any) -> Arrays:
    """Returns `body(machine, *arrays, **static)`, whose results have these types."""
    types = tuple(each.update(weak_type=False) for each in results)
    return float64_p.bind(*arrays, body=body, results=types, static=tuple(static.items()))


def elementwise(
    function: Callable[..., Double], *arrays: jax.Array, dtype: str | None = None, **static: Any
) -> jax.Array:
    """Returns a function of `Double`s for each element, rounded once to `dtype` or the first's."""
    dtype = dtype or arrays[0].dtype.name
    aligned = placement.together(*jnp.broadcast_arrays(*arrays))
    result = jax.typeof(aligned[0]).update(dtype=jnp.dtype(dtype))
    return call(_each_element, aligned, [result], function=function, dtype=dtype, **static)[0]


def _each_element(
    machine: Machine, *arrays: jax.Array, function: Callable[..., Double], dtype: str, **static: Any
) -> Arrays:
    return [function(*(Double.of(each, machine) for each in arrays), **static).to(dtype)]


def _lower(
    has_float64: bool, context: Any, *values: mlir.Value, body: Body, static: Static, **_: object
) -> Any:
    def run(*arrays: jax.Array) -> Arrays:
        may_be_flushed = any(each.dtype == "float64" for each in arrays)
        with (
            jax.enable_x64(),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
        ):
            machine = Hardware() if has_float64 and not may_be_flushed else Integers()
            return body(machine, *arrays, **dict(static))

    # Some of JAX's lowerings make constants of their own. Symbolic sizes must keep their type.
    with contextlib.nullcontext() if context.dim_var_values else jax.enable_x64():
        return mlir.lower_fun(run, multiple_results=True)(context, *values)


@functools.lru_cache(maxsize=1024)
def _compiled(**params: Any) -> Callable[..., Arrays]:
    return jax.jit(functools.partial(float64_p.bind, **params))


def _run_eagerly(*arrays: jax.Array, **params: Any) -> Arrays:
    with jax.disable_jit(False):
        return _compiled(**params)(*arrays)


def _batch(
    arrays: Arrays, dims: Sequence[int | None], *, body: Body, static: Static, **_: object
) -> tuple[Arrays, list[int]]:
    assert body is _each_element, "Only elementwise calls are mapped."
    size = next(a.shape[dim] for a, dim in zip(arrays, dims, strict=True) if dim is not None)
    fronted = map(functools.partial(batching.bdim_at_front, size=size), arrays, dims)
    options = dict(static)
    return [elementwise(options.pop("function"), *fronted, **options)], [0]


float64_p = Primitive("jaxconv_in_float64")
float64_p.multiple_results = True
float64_p.def_abstract_eval(lambda *_, results, **__: list(results))
float64_p.def_impl(_run_eagerly)
batching.primitive_batchers[float64_p] = _batch
mlir.register_lowering(float64_p, functools.partial(_lower, False))
for _platform in _HAS_FLOAT64:
    mlir.register_lowering(float64_p, functools.partial(_lower, True), _platform)
