"""`lax.conv_general_dilated` and `lax.dot_general`, with `lax`'s signatures, run by jaxconv.

`lax` itself reads the arguments, so the shapes, dtypes and errors are its own.
"""

import functools
from collections.abc import Callable, Sequence

import jax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxconv.dispatch.implementations import ImplementationName
from jaxconv.ops import primitive
from jaxconv.spec.numerics import Numerics
from jaxconv.transforms import replacements
from jaxconv.transforms.options import Options, stored_as

__all__ = ["conv_general_dilated", "dot_general"]

type _Sharding = jax.NamedSharding | jax.P | None


def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: _Sharding = None,
    *,
    numerics: Numerics | None = None,
    key: jax.Array | None = None,
    implementation: ImplementationName | None = None,
) -> jax.Array:
    """Returns `jax.lax.conv_general_dilated`'s result, summed in float32 or wider and rounded once.

    `numerics`, `key` and `implementation` are as for `jaxconv.conv`.
    """
    given = dict(locals())
    options = Options.parse(given.pop("numerics"), given.pop("implementation"))
    return _run(lax.conv_general_dilated, options, **given)


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: _Sharding = None,
    reduction_order: object = None,
    numerics: Numerics | None = None,
    key: jax.Array | None = None,
    implementation: ImplementationName | None = None,
) -> jax.Array:
    """Returns `jax.lax.dot_general`'s result, summed in float32 or wider and rounded once.

    `numerics` and `key` are as for `jaxconv.contract`. The only `implementation` is pure JAX.
    `reduction_order`, which `lax` has from JAX 0.12, must be None: `numerics` sets the order.
    """
    given = dict(locals())
    if given.pop("reduction_order") is not None:
        raise NotImplementedError(
            f"reduction_order={reduction_order!r} is not one that jaxconv sums in; leave it out, "
            "and for fixed bits pass numerics=Numerics(accumulate='sequential') or 'exact'."
        )
    options = Options.parse(given.pop("numerics"), given.pop("implementation"))
    if options.request.names_a_kernel:
        raise NotImplementedError(
            f"implementation={implementation!r} has no dot; pass 'xla', or leave it out."
        )
    return _run(lax.dot_general, options, **given)


@primitive.with_standard_promotion
def _run(
    function: Callable[..., jax.Array],
    options: Options,
    lhs: ArrayLike,
    rhs: ArrayLike,
    key: jax.Array | None,
    **arguments: object,
) -> jax.Array:
    call = functools.partial(function, **arguments)
    equation = jax.make_jaxpr(call)(lhs, rhs).eqns[-1]
    result, stored = replacements.result_type(equation), options.numerics.out_dtype
    if stored and arguments["preferred_element_type"] is not None and stored != result.dtype:
        raise ValueError(
            f"preferred_element_type={result.dtype.name!r} contradicts numerics.out_dtype="
            f"{stored!r}; pass only one."
        )
    if reason := options.why_not(result.dtype):
        is_integer = not jax.dtypes.issubdtype(result.dtype, jax.numpy.inexact)
        if is_integer and not options.rounds and options.implementation is None:
            return call(lhs, rhs)
        raise NotImplementedError(
            f"numerics={options.numerics} and implementation={options.implementation!r} do not "
            f"apply to a result of {result.dtype}, because {reason}; leave them out."
        )
    y = replacements.of_lax(
        equation, [jax.numpy.asarray(lhs), jax.numpy.asarray(rhs)], options, key
    )
    return y if stored else stored_as(y, result.dtype)
