"""The keys of a problem that say how an array is quantised, with the arrays that they bring."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np

from jaxconv.ops.quantized.array import LEAVES, Quantized, check_zero_point
from jaxconv.oracle.quantization import arrays as oracle
from jaxconv.oracle.rounding import round_to, store, widen
from jaxconv.spec import checks, formats
from jaxconv.spec.quantization import scales
from jaxconv.spec.quantization.axes import Axes
from jaxconv.spec.quantization.recipes import Recipe, parse_recipe

# For the two operands and the result.
KEYS = ("quantization", "weight_quantization", "out_quantization")
PARTS = LEAVES[1:]
_OWN_KEYS = ("scale", "tensor_scale", "scale_shape", "zero_point_shape")


def array_names(*roles: str) -> tuple[str, ...]:
    return tuple(f"{role}_{part}" for role in roles for part in PARTS)


def as_table(key: str, value: object) -> dict[str, Any]:
    """Returns a key's value as a table, if it is a name."""
    if isinstance(value, Mapping):
        return dict(value)
    fields = dataclasses.asdict(parse_recipe(key, value))
    return {name: each for name, each in fields.items() if each is not None}


@dataclasses.dataclass(frozen=True)
class Stated:
    """How the array `role` is quantised.

    Attributes:
      parts: The shape and type of each of `PARTS` that it has.
      scale, zero_point: The one value that all of them have, if that is stated.
    """

    role: str
    recipe: Recipe
    shape: tuple[int, ...]
    parts: dict[str, jax.ShapeDtypeStruct]
    scale: float | None
    zero_point: int | None

    @classmethod
    def parse(cls, key: str, value: object, role: str, shape: tuple[int, ...], axes: Axes) -> Self:
        table = as_table(key, value)
        checks.known_keys(table, [*Recipe.__dataclass_fields__, *_OWN_KEYS])
        own = {name: table.pop(name) for name in _OWN_KEYS if name in table}
        scale, zero_point = own.get("scale", True), None
        if not isinstance(scale, bool) and not (checks.is_finite(scale) and scale > 0):
            raise ValueError(f"{key} has scale={scale!r}; pass true, false or a positive number.")
        if checks.is_integer(table.get("zero_point")):
            zero_point, table["zero_point"] = table["zero_point"], True
        recipe = parse_recipe(key, table)
        if zero_point is not None:
            check_zero_point(np.int64(zero_point), recipe.format)

        def shaped(part: str, usual: tuple[int, ...], dtype: str) -> jax.ShapeDtypeStruct:
            name = f"{key}.{part}_shape"
            given = own.get(f"{part}_shape", usual)
            if not isinstance(given, list | tuple):
                raise TypeError(f"{name}={given!r}; pass a list with the size of each axis.")
            sizes = tuple(checks.integer(name, size, least=1) for size in given)
            scales.block_size_of(name, sizes, shape, recipe.block_size)
            return jax.ShapeDtypeStruct(scales.with_rank(sizes, len(shape)), np.dtype(dtype))

        usual, ones = _usual_shape(recipe, role, shape, axes), (1,) * len(shape)
        parts = {"scale": shaped("scale", usual, recipe.scale_format)}
        if recipe.zero_point:
            usual = parts["scale"].shape if zero_point is None else ones
            parts["zero_point"] = shaped("zero_point", usual, recipe.dtype)
        if checks.boolean(
            "tensor_scale", own.get("tensor_scale", recipe.has_tensor_scale and role != "y")
        ):
            if role == "y":
                raise ValueError(f"{key} has a tensor_scale; multiply it into y_scale.")
            parts["tensor_scale"] = jax.ShapeDtypeStruct(ones, np.float32)
        if scale is False:
            del parts["scale"]  # Its data is then made as for a scale of 1.
        return cls(
            role, recipe, shape, parts, None if scale is True else float(scale or 1), zero_point
        )

    def shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Returns the types of its arrays. The result itself is no input."""
        values = {self.role: jax.ShapeDtypeStruct(self.shape, np.dtype(self.recipe.dtype))}
        parts = {f"{self.role}_{name}": each for name, each in self.parts.items()}
        return parts if self.role == "y" else values | parts

    def joined(self, values: Any, arrays: Mapping[str, Any]) -> Quantized:
        """Returns these values with their parts from `arrays`."""
        parts = {name: arrays[f"{self.role}_{name}"] for name in self.parts}
        return Quantized(values, **parts, block_size=self.recipe.block_size)

    def requantize(self, arrays: Mapping[str, Any]) -> tuple[Recipe, Any, Any]:
        return self.recipe, arrays.get("y_scale", 1.0), arrays.get("y_zero_point")

    @property
    def typical_steps(self) -> float:
        """The deviation of normal values that fill the format, with few clipped."""
        least, most = oracle.range_of(self.recipe.format)
        return (most - least) / 8

    def drawn_parts(self, size: float, source: np.random.PCG64) -> Quantized:
        """Returns seeded scales and zero points that suit real values with this deviation.

        The scales differ by up to four times, so that a kernel which misplaces them shows it.
        """
        found: dict[str, Any] = {}
        scale = 2.0 ** math.frexp(size / self.typical_steps)[1]
        if "tensor_scale" in self.parts:
            whole = scale / 48
            found["tensor_scale"] = store(
                np.full(self.parts["tensor_scale"].shape, whole), "float32"
            )
            scale /= whole
        if own := self.parts.get("scale"):
            factors = (source.random_raw(own.shape) % 3072 + 1024) / 2048
            drawn = np.full(own.shape, self.scale) if self.scale else factors * scale
            found["scale"] = store(round_to(drawn, own.dtype.name, saturate=True), own.dtype.name)
        if own := self.parts.get("zero_point"):
            least, most = oracle.range_of(self.recipe.format)
            quarter = int(most - least + 1) // 4
            drawn = least + quarter + (source.random_raw(own.shape) % (2 * quarter)).astype(int)
            stated = drawn if self.zero_point is None else np.full(own.shape, self.zero_point)
            found["zero_point"] = store(stated, own.dtype.name)
        return Quantized(None, **found, block_size=self.recipe.block_size)

    def values_for(self, real: np.ndarray, parts: Quantized) -> np.ndarray:
        """Returns the values of an array with this deviation in steps: 1 if there is no scale."""
        block_size = scales.block_size_of(
            "scale", np.shape(parts.scale), self.shape, parts.block_size
        )
        given = dataclasses.replace(
            parts,
            scale=np.float32(1) if parts.scale is None else parts.scale,
            block_size=block_size,
        )
        return oracle.quantize(real, self.recipe, given=given).values


def _usual_shape(recipe: Recipe, role: str, shape: tuple[int, ...], axes: Axes) -> tuple[int, ...]:
    """Returns the scales' shape: blocks lie along a summed axis, and channels are the others."""
    labels = [label for label in axes.labels if label != "group" or axes.split is None]
    if role == "y":
        chosen = ["out"] if axes.split is not None else labels[-1:]
    else:
        chosen = [axes.labels[a] for a in (axes.summed[-1:] if recipe.block_size else axes.kept)]
    along = [axis for axis, label in enumerate(labels) if label in chosen]
    return scales.scale_shape(
        shape, along if recipe.block_size or recipe.per_channel else (), recipe.block_size
    )


def _deviations(stated: Mapping[str, Stated], roles: tuple[str, ...], terms: int) -> list[float]:
    """Returns a deviation for each operand, with which a stated scale of y does not saturate."""
    own = [stated.get(role) for role in roles]
    sizes = [each.scale * each.typical_steps if each and each.scale else 1.0 for each in own]
    y, is_free = stated.get("y"), [not (each and each.scale) for each in own]
    wanted = y.scale * y.typical_steps if y and y.scale else 1.0
    shrinking = wanted / (sizes[0] * sizes[1] * math.sqrt(terms))
    if any(is_free):
        sizes[1 if is_free[1] else 0] *= shrinking
    elif y and y.scale and shrinking < 1:  # Most values may then be zero, but not all.
        steps = (max(each.typical_steps * math.sqrt(shrinking), 0.35) for each in own if each)
        sizes = [n * (each.scale or 1) for n, each in zip(steps, filter(None, own), strict=True)]
    return sizes


def made(
    real: Mapping[str, np.ndarray],
    shapes: Mapping[str, jax.ShapeDtypeStruct],
    stated: Mapping[str, Stated],
    terms: int,
    source: np.random.PCG64,
) -> dict[str, np.ndarray]:
    """Returns the arrays of `shapes`, from float32 ones of a pattern. The operands come first."""
    roles, arrays, units = tuple(real)[:2], {}, 1.0
    stated = {
        role: Stated(role, Recipe(name), shapes[role].shape, {}, 1.0, None)
        for role in roles
        if (name := shapes[role].dtype.name) in formats.INTEGER_FORMATS  # Plain integers.
    } | dict(stated)
    sizes = _deviations(stated, roles, terms)
    result_size = sizes[0] * sizes[1] * math.sqrt(terms)
    for role, size in (*zip(roles, sizes, strict=True), ("y", result_size)):
        own, streamed = stated.get(role), [role, "history"] if role == roles[0] else [role]
        parts = own and own.drawn_parts(size, source)
        for name in own.parts if own else ():
            arrays[f"{role}_{name}"] = getattr(parts, name)
        if role != "y" and own:
            units *= own.scale or size / own.typical_steps
        for name in real.keys() & streamed:
            values = widen(real[name]) * (size * math.sqrt(terms) if role == roles[1] else size)
            values = store(values, "float32")
            arrays[name] = own.values_for(values, parts) if own and parts else values
    for name in shapes.keys() - arrays.keys():
        is_added = name in ("bias", "residual", "c")
        size = 2.0 ** math.frexp(result_size / 2)[1] if is_added else 1
        is_whole = "int" in shapes[name].dtype.name
        arrays[name] = (
            np.rint(widen(real[name]) * size / units) if is_whole else widen(real[name]) * size
        )
    return {
        name: arrays[name]
        if arrays[name].dtype == each.dtype
        else store(arrays[name], each.dtype.name)
        for name, each in shapes.items()
    }
