"""`contract`: a two-operand einsum with scaling, sliding windows and `conv`'s numerics."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxconv.numerics import arithmetic
from jaxconv.ops import arrays, fused_contraction, primitive
from jaxconv.ops.options import Padding
from jaxconv.sharding import signature
from jaxconv.spec.contract import ContractSpec, build_contract_spec, check_needed, check_scalar
from jaxconv.spec.numerics import Numerics


def contract(
    subscripts: str,
    a: ArrayLike | None,
    b: ArrayLike | None,
    c: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 0,
    conjugate_a: bool = False,
    conjugate_b: bool = False,
    mirror_a: str = "",
    mirror_b: str = "",
    stride: int | Sequence[int] = 1,
    padding: Padding = "valid",
    dilation: int | Sequence[int] = 1,
    packed_int8: bool = False,
    every: int | None = None,
    numerics: Numerics = Numerics(),
    key: jax.Array | None = None,
    workspace_limit: int | None = None,
) -> jax.Array:
    """Computes alpha * sum(a * b) + beta * c over any free, batch and summed indices.

    Products are summed in float32 or wider (int32 for integers), never in TF32, and the result is
    rounded once. `numerics` changes that, as for `conv`.

    Args:
      subscripts: As for einsum: "bik,bkj->bij". An axis written "(h+r)" is a sliding window that
        is read at `h * stride + r * dilation - low`, where h is in the output and r is summed.
      a, b: The operands. They may be None if alpha is zero.
      c: An array of the whole output's shape. It may be None if beta is zero.
      alpha, beta: Scalars, which may be traced. A zero drops its term, with any NaN in it.
      conjugate_a, conjugate_b: Whether to conjugate that operand.
      mirror_a, mirror_b: The summed indices along which that operand is read backwards.
      stride, padding, dilation: As for `conv`: one value, or one for each window, in the order
        that they are written. The padding is zeros.
      packed_int8: Whether a and b are 32-bit words, each holding four int8 terms of the sum.
      every: Computes only `result.ravel()[::every]`, and returns that.
      numerics: Where to round, and to what.
      key: A random key, for stochastic rounding. The other modes do not read it.
      workspace_limit: The most temporary memory that the call may use, in bytes.

    Raises:
      ValueError, TypeError: An argument is wrong, or `workspace_limit` cannot be met.
      NotImplementedError: An exact sum of complex numbers was asked for.
    """
    return _check_and_run(**locals())


def _check_and_run(subscripts: str, key: object, **options: Any) -> jax.Array:
    given = {name: options.pop(name) for name in "abc"}
    given |= {name: arrays.as_array(name, each) for name, each in given.items() if each is not None}
    scalars = {name: options.pop(name) for name in ("alpha", "beta")}
    traced = {name: isinstance(each, jax.core.Tracer) for name, each in scalars.items()}
    for name, scalar in scalars.items():
        check_scalar(name, scalar)
        if not traced[name]:
            check_needed(name, scalar, given)
    spec = build_contract_spec(subscripts, *given.values(), **options)
    arrays.require_x64_for(accumulator=spec.numerics.accumulator)
    operands: dict[str, ArrayLike | None] = {}
    for name, needs in (("alpha", {"x": given["a"], "w": given["b"]}), ("beta", {"c": given["c"]})):
        scalar = _as_scalar(name, scalars[name], spec.epilogue_dtype)
        if any(array is None for array in needs.values()):
            if traced[name]:  # Whether it is zero is known only at run time.
                present = {each: None if array is None else () for each, array in given.items()}
                jax.debug.callback(functools.partial(check_needed, name, arrays=present), scalar)
        elif traced[name] or scalar != 0:
            operands |= needs | ({name: scalar} if traced[name] or scalar != 1 else {})
    if (words := arrays.key_words(key, spec.numerics.rounding, spec.whole_shape)) is not None:
        operands["key"] = words
    if not operands.keys() - {"key"}:
        return jnp.zeros(spec.out_shape, spec.numerics.out_dtype)
    return run(operands, spec)


def _as_scalar(name: str, value: ArrayLike, dtype: str) -> jax.Array | np.ndarray:
    """Returns alpha or beta as `dtype`, after checking that it can be converted."""
    check_scalar(name, value, dtype)
    if not isinstance(value, jax.core.Tracer):
        with np.errstate(over="ignore"):
            return np.asarray(value).astype(dtype)
    if jnp.issubdtype(value.dtype, jnp.floating) and np.dtype(dtype).kind == "f":
        return arithmetic.convert(value, dtype)
    return value.astype(dtype)


@functools.partial(jax.jit, static_argnums=1)
def run(operands: dict[str, jax.Array], spec: ContractSpec) -> jax.Array:
    """Returns the result of a checked call. `fused_contraction.bind` names the operands."""
    for name in operands.keys() & {"x", "w"}:  # Drops the axes that only broadcast.
        operands[name] = operands[name].reshape(spec.type_of(name)[0])
    aligned = primitive.aligned([*operands.values()], signature.of_contraction([*operands], spec))
    return fused_contraction.bind(dict(zip(operands, aligned, strict=True)), spec)
