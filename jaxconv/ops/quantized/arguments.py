"""Reads the arguments of a call that has quantised operands, recipes or a requantised result."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxconv.ops import arrays
from jaxconv.ops.quantized import array, quantize
from jaxconv.ops.quantized.array import Quantized
from jaxconv.spec import formats
from jaxconv.spec.accumulate import tensor_cores
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.formats import Shaped
from jaxconv.spec.numerics import Numerics, check_numerics, has_recipes
from jaxconv.spec.quantization import scales
from jaxconv.spec.quantization.axes import Axes, Spec, axes_of
from jaxconv.spec.quantization.recipes import VALUE_FORMATS, Recipe, RecipeLike, recipe_of

type Requantize = (
    RecipeLike | tuple[RecipeLike, ArrayLike] | tuple[RecipeLike, ArrayLike, Any] | None
)
type Accept = Callable[[str, Any], Any]

# The options that a quantised call refuses, and why.
_UNSUPPORTED = {
    "workspace_limit": "it holds whole arrays of values and sums",
    "axis_names": "the devices' scales could differ; use a mesh's automatic or explicit axes",
    "every": "its scales are those of whole rows; slice the result",
    "packed_int8": "each value has its own byte",
}


def is_quantized(operands: Sequence[object], numerics: Numerics, requantize: object) -> bool:
    has_arrays = any(isinstance(each, Quantized) for each in operands)
    return has_arrays or requantize is not None or has_recipes(check_numerics(numerics))


def accept_either(accept: Accept) -> Accept:
    """Returns a function that accepts an operand, whether it is an array or a `Quantized`."""
    # The types of the leaves say how exact their products are, so they are not widened.
    accept_leaf = arrays.as_readable if accept is arrays.as_operand else accept
    return lambda name, value: (
        array.accepted(name, value, accept_leaf)
        if isinstance(value, Quantized)
        else accept(name, value)
    )


def check_options(options: Mapping[str, Any], numerics: Numerics, requantize: object) -> None:
    for name, reason in _UNSUPPORTED.items():
        if options.get(name) is not None and options[name] is not False:
            raise NotImplementedError(
                f"{name}={options[name]!r} does not apply to a quantised call, as {reason}; "
                "leave it out."
            )
    for name in ("round_result", "out_dtype") if requantize is not None else ():
        if (value := getattr(numerics, name)) is not None:
            raise ValueError(
                f"numerics has {name}={value!r}, but requantize says how the result is rounded "
                "and stored; leave one out."
            )


def as_quantized(operand: Any) -> Any:
    """Returns plain integers as a `Quantized` with no scale, and anything else as it is."""
    is_plain = not isinstance(operand, Quantized | None)
    return (
        Quantized(operand)
        if is_plain and str(operand.dtype) in formats.INTEGER_FORMATS
        else operand
    )


def is_unscaled(x: Any, w: Any, requantize: object) -> bool:
    """Returns whether the result is int32: the operands are integers with at most zero points."""
    return requantize is None and all(
        isinstance(each, Quantized)
        and formats.is_integer(str(each.values.dtype))
        and each.scale is None
        and each.tensor_scale is None
        for each in (x, w)
    )


def stand_ins(
    x: Any, w: Any, numerics: Numerics, requantize: object
) -> tuple[Shaped, Shaped, Numerics]:
    """Returns the operands and numerics of the ordinary call that has this one's shapes and types.

    A `Quantized` counts as the other operand's type, or float32, with a recipe in `operands`.
    """
    if is_unscaled(x, w, requantize):
        return x.values, w.values, numerics
    plain = [str(each.dtype) for each in (x, w) if not isinstance(each, Quantized | None)]
    if unsuited := [name for name in plain if name not in formats.STORED_FLOATS]:
        raise TypeError(
            f"An operand has dtype {unsuited[0]}, which a quantised call does not take; pass real "
            "floats, or integers of at most 8 bits."
        )
    dtype = next((name for name in plain if name in formats.ARITHMETIC_DTYPES), "float32")
    pair, operands = [x, w], list(numerics.operands)
    for position, each in enumerate(pair):
        if isinstance(each, Quantized):
            pair[position] = jax.ShapeDtypeStruct(each.shape, dtype)
            operands[position] = Recipe(each.values.dtype)
    return pair[0], pair[1], dataclasses.replace(numerics, operands=operands)


def is_outside(q: Quantized, own: Axes) -> bool:
    """Returns whether its scales are applied after the sum."""
    shape = scales.with_rank(np.shape(q.scale), q.ndim)
    return q.scale is None or (q.block_size is None and own.is_constant_in_sums(shape))


def summed_formats(operands: Mapping[str, Any], spec: Spec) -> tuple[str, ...]:
    """Returns the formats of "x" and "w" in the sums. Block scales make an operand wide."""
    found, wide = [], formats.widened(spec.numerics.accumulator)
    for name, field, plain in zip("xw", spec.numerics.operands, spec.operand_formats, strict=True):
        if isinstance(q := operands[name], Quantized):
            found.append(str(q.values.dtype) if is_outside(q, axes_of(spec, name)) else wide)
        elif recipe := recipe_of(field):
            found.append(wide if recipe.block_size else recipe.format)
        else:
            found.append(plain)
    return tuple(map(formats.read_as, found))


def multiplied_as(pair: Sequence[str]) -> tuple[str, ...]:
    """Returns the types in which the sums take a pair of `summed_formats`.

    Unless both are integers, narrow values become half precision, which holds them all and has fast
    kernels. The fp8 formats of tensor cores stay, as those align products by their exponents.
    """
    if all(map(formats.is_integer, pair)):
        return tuple(pair)
    halves = ("float16" if name == "float16" else "bfloat16" for name in pair[::-1])
    is_narrow = (name in VALUE_FORMATS and name not in tensor_cores.FP8 for name in pair)
    return tuple(
        half if narrow else name for name, half, narrow in zip(pair, halves, is_narrow, strict=True)
    )


@dataclasses.dataclass(frozen=True)
class Output:
    """How a result is requantised. The fields are `quantize.read`'s results."""

    recipe: Recipe
    axes: tuple[int, ...]
    given: Quantized | None

    @classmethod
    def parse(cls, requantize: Any, spec: Spec, accept: Accept) -> "Output | None":
        if requantize is None:
            return None
        parts = requantize if isinstance(requantize, list | tuple) else [requantize]
        if not 1 <= len(parts) <= 3:
            raise ValueError(
                f"requantize has {len(parts)} entries; pass a recipe, or "
                "(format, scale, zero_point)."
            )
        format, scale, zero_point = (*parts, None, None)[:3]
        shape = spec.out_shape
        try:
            recipe = quantize.read(shape, format, accept)[0]
            has_axis = (
                recipe.block_size or recipe.per_channel or len(getattr(scale, "shape", ())) == 1
            )
            axis = spec.channel_axis if isinstance(spec, ConvSpec) else -1
            options = {"axis": axis if has_axis and shape else None, "scale": scale}
            return cls(*quantize.read(shape, format, accept, zero_point=zero_point, **options))
        except (TypeError, ValueError) as error:
            raise type(error)(f"In requantize, {error}") from None
