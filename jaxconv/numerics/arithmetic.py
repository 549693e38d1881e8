"""Elementwise arithmetic in two forms: the backend's own, and one that is bitwise portable."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxconv.numerics import bits, ieee, placement, rounding
from jaxconv.spec import formats
from jaxconv.spec.numerics import Numerics

type Arrays = Sequence[jax.Array]
type BatchDims = Sequence[int | None]


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """A set of differentiable elementwise operations.

    Attributes:
      convert: Changes type, rounding to nearest.
      convert_tangent: The same, where XLA must not skip the rounding, forwards or transposed.
      comparable: Returns a value of the same sign that is never flushed to zero.
    """

    convert: Callable[[jax.Array, str], jax.Array]
    convert_tangent: Callable[[jax.Array, str], jax.Array]
    add: Callable[[jax.Array, jax.Array], jax.Array]
    multiply: Callable[[jax.Array, jax.Array], jax.Array]
    comparable: Callable[[jax.Array], jax.Array]


def mapped_size(arrays: Arrays, dims: BatchDims) -> int:
    return next(a.shape[dim] for a, dim in zip(arrays, dims, strict=True) if dim is not None)


def _elementwise(name: str, compute: Callable[..., jax.Array], *static: str) -> Primitive:
    """Returns a primitive for `compute`, because JAX cannot differentiate bit operations."""
    primitive = Primitive(f"jaxconv_{name}")
    primitive.def_impl(jax.jit(compute, static_argnames=static))
    mlir.register_lowering(primitive, mlir.lower_fun(compute, multiple_results=False))

    @primitive.def_abstract_eval
    def _(x: ShapedArray, *_: ShapedArray, dtype: str | None = None, **__: object) -> ShapedArray:
        return x.update(dtype=jnp.dtype(dtype or x.dtype), weak_type=False)

    def batch(arrays: Arrays, dims: BatchDims, **params: str) -> tuple[jax.Array, int]:
        to_front = functools.partial(batching.bdim_at_front, size=mapped_size(arrays, dims))
        return primitive.bind(*placement.together(*map(to_front, arrays, dims)), **params), 0

    batching.primitive_batchers[primitive] = batch
    return primitive


def _convert(x: jax.Array, dtype: str) -> jax.Array:
    # The barrier keeps XLA from cancelling a widening cast against the caller's narrowing one.
    return rounding.portable_cast(lax.optimization_barrier(x) if x.itemsize < 4 else x, dtype)


_convert_p = _elementwise("convert", _convert, "dtype")
_add_p = _elementwise("add", ieee.add)
_multiply_p = _elementwise("multiply", ieee.multiply)


def convert(x: jax.Array, dtype: str) -> jax.Array:
    return _convert_p.bind(x, dtype=jnp.dtype(dtype).name)


def _rounded_if_backward(x: jax.Array, format: str, is_backward: bool) -> jax.Array:
    return rounding.round_to(x, format) if is_backward else x


_cotangent_p = _elementwise("round_cotangent", _rounded_if_backward, "format", "is_backward")
ad.deflinear2(
    _cotangent_p,
    lambda cotangent, _, format, is_backward: [
        _cotangent_p.bind(cotangent, format=format, is_backward=not is_backward)
    ],
)


def with_rounded_cotangent(tangent: jax.Array, format: str | None, known: str) -> jax.Array:
    """Returns the tangent. Its transpose rounds to `format` a cotangent in the format `known`."""
    if format is None or formats.fits(known, format):
        return tangent
    return _cotangent_p.bind(tangent, format=format, is_backward=False)


_cpu_barrier_p = _elementwise("cpu_barrier", lambda x: x)
mlir.register_lowering(_cpu_barrier_p, mlir.lower_fun(lax.optimization_barrier, False), "cpu")
ad.deflinear2(_cpu_barrier_p, lambda cotangent, _: [_cpu_barrier_p.bind(cotangent)])


def barrier_on_cpu(x: jax.Array) -> jax.Array:
    """Returns x, behind a barrier that a GPU or TPU leaves out."""
    return _cpu_barrier_p.bind(x)


def _native_convert(x: jax.Array, dtype: str) -> jax.Array:
    """Returns x as `dtype`. fp8 needs the primitive, as `rounding.cast` has no gradient there."""
    return (
        convert(x, dtype)
        if dtype in formats.FORMATS and formats.itemsize(dtype) == 1
        else rounding.cast(x, dtype)
    )


def _add(a: jax.Array, b: jax.Array) -> jax.Array:
    return _add_p.bind(*placement.together(*jnp.broadcast_arrays(a, b)))


def _multiply(a: jax.Array, b: jax.Array) -> jax.Array:
    return _multiply_p.bind(*placement.together(*jnp.broadcast_arrays(a, jnp.asarray(b, a.dtype))))


def _comparable(x: jax.Array) -> jax.Array:
    if x.dtype.kind == "c":
        return lax.complex(ieee.comparable(x.real), ieee.comparable(x.imag))
    return ieee.comparable(x)


def _add_jvp(primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
    nonzero = (each for each in tangents if not isinstance(each, ad.Zero))
    return _add(*primals), functools.reduce(_add, nonzero)


def _multiply_jvp(primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
    pairs = zip(tangents, reversed(primals), strict=True)
    terms = (_multiply(each, other) for each, other in pairs if not isinstance(each, ad.Zero))
    return _multiply(*primals), functools.reduce(_add, terms)


def _multiply_transpose(cotangent: jax.Array, _: object, factor: jax.Array) -> list[object]:
    return [None if isinstance(cotangent, ad.Zero) else _multiply(cotangent, factor), None]


ad.deflinear2(_convert_p, lambda cotangent, x, dtype: [convert(cotangent, x.aval.dtype)])
ad.primitive_jvps[_add_p] = _add_jvp
ad.primitive_transposes[_add_p] = lambda cotangent, *terms: [
    cotangent if ad.is_undefined_primal(term) else None for term in terms
]
ad.primitive_jvps[_multiply_p] = _multiply_jvp
ad.primitive_transposes[_multiply_p] = _multiply_transpose

_copies_p = Primitive("jaxconv_two_copies")
_copies_p.multiple_results = True
_copies_p.def_impl(lambda x: [x, x])
_copies_p.def_abstract_eval(lambda x: [x, x])
mlir.register_lowering(_copies_p, lambda _, x: [x, x])
batching.primitive_batchers[_copies_p] = lambda xs, dims: (_copies_p.bind(*xs), [*dims, *dims])
ad.deflinear2(_copies_p, lambda cotangents, _: [_add(*map(ad.instantiate_zeros, cotangents))])


def two_copies(x: jax.Array) -> Arrays:
    """Returns x twice. Their cotangents are added portably, where JAX's own add could flush."""
    return _copies_p.bind(x)


NATIVE = Arithmetic(_native_convert, rounding.cast_tangent, operator.add, operator.mul, lambda x: x)
PORTABLE = Arithmetic(convert, convert, _add, _multiply, _comparable)


def unfusable(product: jax.Array) -> jax.Array:
    """Returns the product through a no-op that stops the compiler fusing it into an FMA."""
    if product.dtype.kind != "f":
        return lax.optimization_barrier(product)
    raw = bits.of(product)
    return bits.to_float(raw ^ lax.optimization_barrier(jnp.zeros((), raw.dtype)))


def for_numerics(numerics: Numerics) -> Arithmetic:
    """Returns the arithmetic that a call needs. Native integer arithmetic is already portable."""
    return PORTABLE if numerics.is_portable and numerics.accumulator != "int32" else NATIVE
