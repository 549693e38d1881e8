"""`lax.dot_general`'s equation as a contraction."""

from typing import Any

import jax

from jaxconv.ops import arrays, contract
from jaxconv.spec.contract import ContractSpec
from jaxconv.spec.numerics import Numerics, sets_roundings
from jaxconv.spec.summation import Sum


def dot(
    lhs: jax.Array, rhs: jax.Array, numerics: Numerics, key: jax.Array | None, **params: Any
) -> jax.Array:
    """Returns the result of `lax.dot_general_p` with these parameters."""
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = params["dimension_numbers"]
    x = tuple(f"lhs {axis}" for axis in range(lhs.ndim))
    shared = dict(zip((*rhs_summed, *rhs_batch), (*lhs_summed, *lhs_batch), strict=True))
    w = tuple(x[shared[axis]] if axis in shared else f"rhs {axis}" for axis in range(rhs.ndim))
    y = (*(x[axis] for axis in lhs_batch), *(a for a in (*x, *w) if (a in x) != (a in w)))
    sizes = dict(zip((*x, *w), (*lhs.shape, *rhs.shape), strict=True))
    loops = tuple((label, sizes[label]) for label in (*y, *(x[axis] for axis in lhs_summed)))
    dtypes = lhs.dtype.name, rhs.dtype.name
    spec = ContractSpec(Sum(loops, x, w, y), numerics.resolved(*dtypes), *dtypes)
    arrays.require_x64_for(accumulator=spec.numerics.accumulator, out_dtype=spec.numerics.out_dtype)
    operands = {"x": lhs, "w": rhs}
    if (words := arrays.key_words(key, numerics.rounding, spec.whole_shape)) is not None:
        operands["key"] = words
    return contract.run(operands, spec.replace(has_own_numerics=sets_roundings(numerics)))
