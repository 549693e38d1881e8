"""`Recipe`: a format with a way to find its scales, and the table of those that have names."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

from jax.typing import DTypeLike

from jaxconv.spec import checks, formats

type RecipeName = Literal[
    "fp8",
    "fp8_e5m2",
    "int8",
    "uint8",
    "int4",
    "uint4",
    "mxfp8",
    "mxfp8_e5m2",
    "mxfp6",
    "mxfp6_e3m2",
    "mxfp4",
    "nvfp4",
]
type RecipeLike = Recipe | RecipeName | DTypeLike | Mapping[str, object]

VALUE_FORMATS = (
    *formats.FP8_DTYPES,
    *formats.FP6_DTYPES,
    "float4_e2m1fn",
    *formats.INTEGER_FORMATS,
)
SCALE_FORMATS = ("float32", *formats.HALF_DTYPES, "float8_e4m3fn", formats.E8M0)
_LARGEST_BLOCK = 2**20


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to quantise an array. By default, one float32 scale serves all of it.

    Attributes:
      format: That of the values: fp8, fp6, fp4, int8, uint8, int4 or uint4.
      block_size: If set, each run of this many values has a scale.
      per_channel: Whether each channel has a scale. In a sum, that is each index of the result.
      scale_format: "float32", "float16", "bfloat16", "float8_e8m0fnu" for the MX formats' powers
        of two, or "float8_e4m3fn", which also brings one float32 scale for the whole array.
      zero_point: Whether integers have zero points. By default, the unsigned ones do.
    """

    format: str
    block_size: int | None = None
    per_channel: bool = False
    scale_format: str = "float32"
    zero_point: bool | None = None

    if TYPE_CHECKING:  # The constructor takes dtypes, and `__post_init__` stores their names.

        def __init__(
            self,
            format: DTypeLike,
            block_size: int | None = ...,
            per_channel: bool = ...,
            scale_format: DTypeLike = ...,
            zero_point: bool | None = ...,
        ) -> None: ...

    def __post_init__(self) -> None:
        for field, options in (("format", VALUE_FORMATS), ("scale_format", SCALE_FORMATS)):
            name = formats.dtype_name(field, getattr(self, field), options)
            object.__setattr__(self, field, name)
        if self.zero_point is None:
            object.__setattr__(self, "zero_point", self.format.startswith("uint"))
        block_size = checks.optional_integer("block_size", self.block_size, least=1)
        if (block_size or 0) > _LARGEST_BLOCK:
            raise ValueError(f"block_size={block_size} is too large; pass at most 2**20.")
        if checks.boolean("per_channel", self.per_channel) and block_size:
            raise ValueError(f"per_channel=True contradicts block_size={block_size}; drop one.")
        if checks.boolean("zero_point", self.zero_point) and not self.is_integer:
            raise ValueError(f"zero_point is for integers, and format={self.format!r}; drop it.")

    @property
    def is_integer(self) -> bool:
        return formats.is_integer(self.format)

    @property
    def has_tensor_scale(self) -> bool:
        return self.scale_format in formats.FP8_DTYPES

    @property
    def dtype(self) -> str:
        """The type of the values. XLA cannot read fp6, so those are held in fp8."""
        return formats.read_as(self.format) if self.format in formats.FP6_DTYPES else self.format


def _microscaling(format: str) -> Recipe:
    return Recipe(format, 32, scale_format=formats.E8M0)


RECIPES: dict[str, Recipe] = {
    "fp8": Recipe("float8_e4m3fn"),
    "fp8_e5m2": Recipe("float8_e5m2"),
    **{name: Recipe(name) for name in formats.INTEGER_FORMATS},
    "mxfp8": _microscaling("float8_e4m3fn"),
    "mxfp8_e5m2": _microscaling("float8_e5m2"),
    "mxfp6": _microscaling("float6_e2m3fn"),
    "mxfp6_e3m2": _microscaling("float6_e3m2fn"),
    "mxfp4": _microscaling("float4_e2m1fn"),
    "nvfp4": Recipe("float4_e2m1fn", 16, scale_format="float8_e4m3fn"),
}


def recipe_or_name(argument: str, value: object, names: tuple[str, ...]) -> Recipe | str:
    """Returns a recipe given whole or as a table, or else one of `names` or of `RECIPES`."""
    if isinstance(value, Mapping):
        checks.known_keys(value, list(Recipe.__dataclass_fields__))
        if "format" not in value:
            raise ValueError(f"{argument}={value!r} has no format; add one, such as 'int8'.")
        return Recipe(**value)
    if isinstance(value, Recipe):
        return value
    return formats.dtype_name(argument, value, tuple(dict.fromkeys((*names, *RECIPES))))


def parse_recipe(argument: str, value: object) -> Recipe:
    """Returns the recipe that a value names. A format alone gets one scale."""
    found = recipe_or_name(argument, value, VALUE_FORMATS)
    return found if isinstance(found, Recipe) else RECIPES.get(found) or Recipe(found)


def recipe_of(field: object) -> Recipe | None:
    """Returns the recipe in a field of `Numerics`, or None if that is a plain format or None."""
    return field if isinstance(field, Recipe) else RECIPES.get(str(field))
