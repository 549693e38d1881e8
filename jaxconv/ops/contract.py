"""`contract`: a two-operand einsum with scaling, sliding windows and `conv`'s numerics."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxconv.dispatch.request import Request
from jaxconv.numerics import arithmetic
from jaxconv.ops import arrays, fused_contraction
from jaxconv.ops.options import Padding, requantize_overloads
from jaxconv.ops.quantized import arguments, array
from jaxconv.ops.quantized import call as quantized
from jaxconv.ops.quantized.arguments import Accept, Output, Requantize
from jaxconv.ops.quantized.array import Quantized
from jaxconv.spec.contract import ContractSpec, build_contract_spec, check_needed, check_scalar
from jaxconv.spec.contract_types import WITH_MIXED_FLOATS
from jaxconv.spec.numerics import Numerics, in_readable_type, without_recipes
from jaxconv.spec.quantization import scales


@requantize_overloads
def contract(
    subscripts: str,
    a: ArrayLike | Quantized | None,
    b: ArrayLike | Quantized | None,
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
    requantize: Requantize = None,
) -> jax.Array | Quantized:
    """Computes alpha * sum(a * b) + beta * c over any free, batch and summed indices.

    Products are summed in float32 or wider (int32 for integers), never in TF32, and the result is
    rounded once. `numerics` changes that, as for `conv`.

    Args:
      subscripts: As for einsum: "bik,bkj->bij". An axis written "(h+r)" is a sliding window that
        is read at `h * stride + r * dilation - low`, where h is in the output and r is summed.
      a, b: The operands: arrays or `Quantized`. They may be None if alpha is zero.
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
      requantize: As for `conv`, with blocks and channels along the last axis.

    Raises:
      ValueError, TypeError: An argument is wrong, or `workspace_limit` cannot be met.
      NotImplementedError: An exact sum of complex numbers was asked for.
    """
    return _check_and_run(**locals())


def read(
    subscripts: str, given: dict[str, Any], accept: Accept, requantize: object, **options: Any
) -> tuple[dict[str, Any], ContractSpec]:
    """Returns "a", "b" and "c", each passed through `accept` unless it is None, and the spec."""
    accepts = dict.fromkeys("ab", arguments.accept_either(accept)) | {"c": accept}
    given = {name: a if a is None else accepts[name](name, a) for name, a in given.items()}
    a, b, numerics = given["a"], given["b"], options.get("numerics", Numerics())
    if arguments.is_quantized([a, b], numerics, requantize):
        arguments.check_options(options, numerics, requantize)
        given |= {"a": arguments.as_quantized(a), "b": arguments.as_quantized(b)}
        a, b, numerics = arguments.stand_ins(given["a"], given["b"], numerics, requantize)
        options |= {"numerics": numerics, "types": WITH_MIXED_FLOATS}
    return given, build_contract_spec(subscripts, a, b, given["c"], **options)


def _check_and_run(subscripts: str, key: object, requantize: object, **options: Any) -> Any:
    given = {name: options.pop(name) for name in "abc"}
    scalars = {name: options.pop(name) for name in ("alpha", "beta")}
    traced = {name: isinstance(each, jax.core.Tracer) for name, each in scalars.items()}
    for name, scalar in scalars.items():
        check_scalar(name, scalar)
        if not traced[name]:
            check_needed(name, scalar, given)
    given, spec = read(subscripts, given, arrays.as_operand, requantize, **options)
    arrays.require_x64_for(accumulator=spec.numerics.accumulator)
    operands: dict[str, ArrayLike | None] = {}
    for name, needs in (("alpha", {"x": given["a"], "w": given["b"]}), ("beta", {"c": given["c"]})):
        scalar = _as_scalar(name, scalars[name], spec.epilogue_dtype)
        if any(each is None for each in needs.values()):
            if traced[name]:  # Whether it is zero is known only at run time.
                present = {each: None if a is None else () for each, a in given.items()}
                jax.debug.callback(functools.partial(check_needed, name, arrays=present), scalar)
        elif traced[name] or scalar != 0:
            operands |= needs | ({name: scalar} if traced[name] or scalar != 1 else {})
    if (words := arrays.key_words(key, spec.numerics.rounding, spec.whole_shape)) is not None:
        operands["key"] = words
    return run(operands, spec, Output.parse(requantize, spec, arrays.as_readable))


def _as_scalar(name: str, value: ArrayLike, dtype: str) -> jax.Array | np.ndarray:
    """Returns alpha or beta as `dtype`, after checking that it can be converted."""
    check_scalar(name, value, dtype)
    if not isinstance(value, jax.core.Tracer):
        with np.errstate(over="ignore"):
            return np.asarray(value).astype(dtype)
    if jnp.issubdtype(value.dtype, jnp.floating) and np.dtype(dtype).kind == "f":
        return arithmetic.convert(value, dtype)
    return value.astype(dtype)


def run(operands: dict[str, Any], spec: ContractSpec, output: Output | None = None) -> Any:
    """Returns the result of a checked call. `fused_contraction.bind` names the operands."""
    dtype, spec = spec.numerics.out_dtype, spec.replace(numerics=in_readable_type(spec.numerics))
    if "x" in operands and arguments.is_quantized([*operands.values()], spec.numerics, output):
        shaped = {name: without_broadcasts(operands[name], name, spec) for name in "xw"}
        (y,) = quantized.run(operands | shaped, spec, Request(), output)
        return y if output else arrays.stored(y, dtype)
    if output is not None:
        raise ValueError("requantize needs a sum, and alpha=0; pass the result to quantize.")
    if not operands.keys() - {"key"}:
        return jnp.zeros(spec.out_shape, dtype)
    plain = spec.replace(numerics=without_recipes(spec.numerics))
    return arrays.stored(fused_contraction.run(operands, plain), dtype)


def without_broadcasts(operand: Any, name: str, spec: ContractSpec) -> Any:
    """Returns an operand without the axes of size 1 that the spec has dropped."""
    shape = spec.type_of(name)[0]
    if operand.shape == shape or not isinstance(operand, Quantized):
        return operand if operand.shape == shape else operand.reshape(shape)

    def reshaped(leaf: jax.Array) -> jax.Array:
        pairs = zip(scales.with_rank(leaf.shape, operand.ndim), operand.shape, strict=True)
        sizes = (own for own, size in pairs if size != 1)
        return leaf.reshape([1 if size == 1 else next(sizes) for size in shape])

    carrier = array.carrier_of(operand)
    return array.changed(jax.tree.map(reshaped, operand), jax.tree.map(reshaped, carrier))
