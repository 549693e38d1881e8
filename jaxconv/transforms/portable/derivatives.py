"""Fixed formulas for derivatives. JAX's own change between its versions, and round differently."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad

from jaxconv.numerics.arithmetic import Arrays
from jaxconv.transforms.portable.step import is_float

# The term that each operand's tangent t adds to that of the result y.
_TERMS: dict[Primitive, tuple[Callable[..., jax.Array], ...]] = {
    lax.div_p: (lambda t, y, a, b: lax.div(t, b), lambda t, y, a, b: lax.mul(t, -lax.div(y, b))),
    lax.sqrt_p: (lambda t, y, x: t * (0.5 / y),),
    lax.rsqrt_p: (lambda t, y, x: t * (-0.5 * (y / x)),),
    lax.exp_p: (lambda t, y, x: t * y,),
    lax.expm1_p: (lambda t, y, x: t * lax.exp(x),),
    lax.log_p: (lambda t, y, x: t / x,),
    lax.log1p_p: (lambda t, y, x: t / (x + 1),),
    lax.tanh_p: (lambda t, y, x: t * ((1 - y) * (1 + y)),),
    lax.logistic_p: (lambda t, y, x: t * (y * (1 - y)),),
    lax.erf_p: (lambda t, y, x: t * (2 / math.sqrt(math.pi) * lax.exp(-x * x)),),
    lax.erfc_p: (lambda t, y, x: t * (-2 / math.sqrt(math.pi) * lax.exp(-x * x)),),
    lax.erf_inv_p: (lambda t, y, x: t * (math.sqrt(math.pi) / 2 * lax.exp(y * y)),),
}
# Part of jit's cache key, so a derivative that was traced outside the context is not reused in it.
_is_fixed = jax.make_user_context(False)


def _jvp(
    primitive: Primitive,
    original: Callable[..., Any],
    primals: Arrays,
    tangents: Arrays,
    **params: Any,
) -> Any:
    if not (_is_fixed.value and is_float(jax.typeof(primals[0]))):
        return original(primals, tangents, **params)
    y, operands = primitive.bind(*primals, **params), list(map(jax.numpy.asarray, primals))
    pairs = zip(tangents, _TERMS[primitive], strict=True)
    terms = [term(t, y, *operands) for t, term in pairs if not isinstance(t, ad.Zero)]
    if not terms:
        return y, ad.Zero(jax.typeof(y).to_tangent_aval())
    return y, functools.reduce(lax.add, terms)


@functools.cache
def _install() -> None:
    for primitive in _TERMS:
        ad.primitive_jvps[primitive] = functools.partial(
            _jvp, primitive, ad.primitive_jvps[primitive]
        )


@contextlib.contextmanager
def fixed() -> Iterator[None]:
    """A context in which JAX differentiates with these formulas. Outside it, nothing changes."""
    _install()
    # Older versions of JAX have softmax's present derivative only behind this setting.
    is_older = getattr(jax.config, "jax_softmax_custom_jvp", True) is False
    softmax = jax.softmax_custom_jvp(True) if is_older else contextlib.nullcontext()
    with _is_fixed(True), softmax:
        yield
