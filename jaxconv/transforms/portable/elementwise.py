"""Rules for arithmetic, elementary functions and conversions. Each result is rounded once."""

import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.numerics import bits, ieee, rounding
from jaxconv.numerics.portable import call, elementary
from jaxconv.numerics.portable.double import Double
from jaxconv.spec import formats
from jaxconv.transforms.portable.step import NotPortableError, Rule, Step, is_complex, is_float

# These take float64 too.
_ARITHMETIC: dict[str, Callable[..., Double]] = {
    "add": operator.add,
    "add_any": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": abs,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "sqrt": Double.sqrt,
    "rsqrt": elementary.rsqrt,
}
FUNCTIONS: dict[str, Callable[..., Double]] = {
    "cos": elementary.cos,
    "cosh": elementary.cosh,
    "erf": elementary.erf,
    "erf_inv": elementary.erf_inv,
    "erfc": elementary.erfc,
    "exp": elementary.exp,
    "exp2": lambda x: elementary.power(x.constant(2), x),
    "expm1": elementary.expm1,
    "log": elementary.log,
    "log1p": elementary.log1p,
    "log2": elementary.log2,
    "logistic": elementary.logistic,
    "pow": elementary.power,
    "rem": elementary.remainder,
    "sin": elementary.sin,
    "sinh": elementary.sinh,
    "tan": elementary.tan,
    "tanh": elementary.tanh,
}
_COMPLEX: dict[str, Callable[..., jax.Array]] = {
    "add": ieee.add,
    "add_any": ieee.add,
    "sub": lambda a, b: ieee.add(a, -b),
    "mul": ieee.multiply,
    "neg": operator.neg,
}


def require_real(*arrays: jax.Array) -> None:
    if any(map(is_complex, arrays)):
        raise NotPortableError("it takes complex numbers")


def _arithmetic(step: Step, *operands: jax.Array) -> jax.Array:
    if is_complex(operands[0]) and step.name in _COMPLEX:
        return _converted(_COMPLEX[step.name](*jnp.broadcast_arrays(*operands)), step.dtype)
    require_real(*operands)
    return call.elementwise(_ARITHMETIC[step.name], *operands, dtype=step.dtype)


def _function(step: Step, *operands: jax.Array) -> jax.Array:
    require_real(*operands)
    if step.dtype == "float64":
        raise NotPortableError("it is in float64, and only narrower types have a portable form")
    return call.elementwise(FUNCTIONS[step.name], *operands)


def _integer_power(step: Step, x: jax.Array) -> jax.Array:
    require_real(x)
    return call.elementwise(elementary.integer_power, x, exponent=step.params["y"])


def widened(x: jax.Array) -> jax.Array:
    """Returns floats as float32, unless they are float64."""
    return x if x.itemsize >= 4 else bits.recast(x, "float32")


def _whole_number(step: Step, x: jax.Array) -> jax.Array:
    """The rule for `floor` and the like, to which a subnormal is as any other small value."""
    require_real(x)
    return bits.recast(step.bind(ieee.comparable(widened(x))), step.dtype)


def _converted(x: jax.Array, dtype: str) -> jax.Array:
    if dtype in formats.COMPLEX_DTYPES:
        part = np.finfo(dtype).dtype.name
        return lax.complex(_converted(x.real, part), _converted(x.imag, part))
    if dtype == "bool":
        return (bits.magnitude(widened(x.real)) | bits.magnitude(widened(x.imag))) != 0
    if not jnp.issubdtype(dtype, jnp.floating):
        return widened(x.real).astype(dtype)
    if dtype not in formats.FLOAT_DTYPES:
        raise NotPortableError(f"jaxconv has no {dtype}")
    x = x.real if is_float(x) or is_complex(x) else x.astype(formats.widened(dtype))
    return rounding.portable_cast(x, dtype)


def _convert(step: Step, x: jax.Array) -> jax.Array:
    return step.bind(_converted(x, step.dtype))


def _iota(step: Step, *sizes: jax.Array) -> jax.Array:
    return _converted(step.bind(*sizes, dtype=np.dtype(np.int32)), step.dtype)


def _reduce_precision(step: Step, x: jax.Array) -> jax.Array:
    own, wanted = jnp.finfo(x.dtype), step.params
    if wanted["exponent_bits"] >= own.nexp and wanted["mantissa_bits"] >= own.nmant:
        return x
    return rounding.portable_cast(step.bind(widened(x)), step.dtype)


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    return call.elementwise(operator.mul, a, b)


def _running_products(x: jax.Array, reverse: bool = False) -> tuple[jax.Array, jax.Array]:
    """Returns the product along the first axis, and each partial one. Each is rounded."""
    require_real(x)
    ones = jnp.ones_like(x, shape=x.shape[1:])
    return lax.scan(lambda total, each: (_product(total, each),) * 2, ones, x, reverse=reverse)


def _cumulative_product(step: Step, x: jax.Array) -> jax.Array:
    axis, reverse = step.params["axis"], step.params["reverse"]
    return jnp.moveaxis(_running_products(jnp.moveaxis(x, axis, 0), reverse)[1], 0, axis)


def _reduce_product(step: Step, x: jax.Array) -> jax.Array:
    axes = sorted(step.params["axes"])
    return _running_products(lax.collapse(jnp.moveaxis(x, axes, range(len(axes))), 0, len(axes)))[0]


RULES: dict[str, Rule] = {
    **dict.fromkeys(_ARITHMETIC, _arithmetic),
    **dict.fromkeys(FUNCTIONS, _function),
    **dict.fromkeys(("floor", "ceil", "round", "sign"), _whole_number),
    "integer_pow": _integer_power,
    "convert_element_type": _convert,
    "iota": _iota,
    "reduce_precision": _reduce_precision,
    "cumprod": _cumulative_product,
    "reduce_prod": _reduce_product,
}
