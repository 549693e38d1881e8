"""The formats that values can be rounded to, and the types that arrays can have."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, Protocol, cast

import ml_dtypes
import numpy as np
from jax.typing import DTypeLike

from jaxconv.spec import checks


class Shaped(Protocol):
    """An array, or anything else with its shape and dtype."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...


@dataclasses.dataclass(frozen=True)
class Format:
    """A binary floating-point format.

    Attributes:
      dtype: The narrowest array type that holds it.
      specials: "ieee", "fn" (no inf, and the top code is NaN), or "fnuz" (no inf, the code of -0
        is NaN, and the bias is one more).
      truncates: Whether it rounds toward zero where the others round to nearest.
    """

    name: str
    exponent_bits: int
    fraction_bits: int
    dtype: np.dtype
    specials: Literal["ieee", "fn", "fnuz"] = "ieee"
    truncates: bool = False

    @property
    def max_exponent(self) -> int:
        return 2 ** (self.exponent_bits - 1) - (self.specials != "fn")

    @property
    def min_exponent(self) -> int:
        return 2 - 2 ** (self.exponent_bits - 1) - (self.specials == "fnuz")

    @property
    def unit_exponent(self) -> int:
        """The exponent of the smallest subnormal, which divides every value."""
        return self.min_exponent - self.fraction_bits

    @property
    def largest(self) -> float:
        missing_codes = 2 if self.specials == "fn" else 1
        return (2 - missing_codes * 2.0**-self.fraction_bits) * 2.0**self.max_exponent

    @property
    def smallest(self) -> float:
        return 2.0**self.unit_exponent

    def fits_in(self, other: "Format") -> bool:
        return (
            self.fraction_bits <= other.fraction_bits
            and self.largest <= other.largest
            and self.smallest >= other.smallest
            and other.specials in ("ieee", self.specials)
        )


FORMATS = {
    entry.name: entry
    for entry in (
        Format("float64", 11, 52, np.dtype(np.float64)),
        Format("float32", 8, 23, np.dtype(np.float32)),
        Format("tf32", 8, 10, np.dtype(np.float32)),
        Format("xf32", 8, 10, np.dtype(np.float32), truncates=True),
        Format("float16", 5, 10, np.dtype(np.float16)),
        Format("bfloat16", 8, 7, np.dtype(ml_dtypes.bfloat16)),
        Format("float8_e4m3fn", 4, 3, np.dtype(ml_dtypes.float8_e4m3fn), "fn"),
        Format("float8_e5m2", 5, 2, np.dtype(ml_dtypes.float8_e5m2)),
        Format("float8_e4m3fnuz", 4, 3, np.dtype(ml_dtypes.float8_e4m3fnuz), "fnuz"),
        Format("float8_e5m2fnuz", 5, 2, np.dtype(ml_dtypes.float8_e5m2fnuz), "fnuz"),
    )
}
HALF_DTYPES = ("float16", "bfloat16")
ARITHMETIC_DTYPES = ("float64", "float32", *HALF_DTYPES)
FP8_DTYPES = tuple(name for name in FORMATS if name.startswith("float8"))
FLOAT_DTYPES = ARITHMETIC_DTYPES + FP8_DTYPES
INTEGER_DTYPES = ("int8", "int32")
COMPLEX_DTYPES = ("complex64", "complex128")
OPERAND_DTYPES = (*FLOAT_DTYPES, "int8", *COMPLEX_DTYPES)
DTYPES = FLOAT_DTYPES + INTEGER_DTYPES + COMPLEX_DTYPES


def dtype_name(argument: str, value: object, options: Sequence[str] = FLOAT_DTYPES) -> str:
    """Returns the name of a type that was given as a dtype or by name."""
    if not isinstance(value, str):
        try:
            # NumPy would read None as float64.
            value = np.dtype(cast(DTypeLike, "None" if value is None else value)).name
        except (TypeError, ValueError):
            raise TypeError(
                f"{argument}={value!r} is not a dtype; pass one of {', '.join(options)}."
            ) from None
    if value.startswith(("int", "uint")) and "int32" not in options:
        raise ValueError(
            f"{argument}={value!r} is an integer type, but the input is floating point; pass one "
            f"of {', '.join(options)}."
        )
    return checks.choice(argument, value, options)


def format_name(argument: str, value: object) -> str:
    """Returns the name of a format: a floating-point dtype, "tf32" or "xf32"."""
    return dtype_name(argument, value, tuple(FORMATS))


def array_dtype(argument: str, array: Shaped, options: Sequence[str] = FLOAT_DTYPES) -> str:
    name = str(array.dtype)
    if name not in options:
        example = "float32" if "float32" in options else options[-1]
        fix = f"convert it to one of {', '.join(options)}, for example with {argument}.astype"
        fix += f"({example!r})"
        if name in COMPLEX_DTYPES:  # Converting would drop the imaginary part.
            fix = f"pass its real and imaginary parts apart, as one of {', '.join(options)}"
        raise TypeError(f"{argument} has dtype {name}; {fix}.")
    return name


def promote(*dtypes: str) -> str:
    """Returns the narrowest of `ARITHMETIC_DTYPES` that holds all of these formats."""
    return next(
        name
        for name in reversed(ARITHMETIC_DTYPES)
        if all(FORMATS[dtype].fits_in(FORMATS[name]) for dtype in dtypes)
    )


def half_dtype(*names: str) -> str | None:
    """Returns float16 or bfloat16, whichever holds all these formats, or None if neither does."""
    return next((half for half in HALF_DTYPES if all(fits(name, half) for name in names)), None)


def widened(dtype: str) -> str:
    """Returns the type of the same kind, with at least 32 bits, that `dtype` is computed in."""
    if dtype in FORMATS:
        return promote(dtype, "float32")
    return "int32" if dtype in INTEGER_DTYPES else dtype


def fits(name: str, other: str) -> bool:
    """Returns whether every value of one format or type is a value of the other."""
    if name in FORMATS and other in FORMATS:
        return FORMATS[name].fits_in(FORMATS[other])
    return other in (name, widened(name))


def after_rounding(dtype: str, target: str | None) -> str:
    """Returns a format that holds every value of `dtype` once it is rounded to `target`."""
    return dtype if target is None or fits(dtype, target) else target


def itemsize(name: str) -> int:
    return (FORMATS[name].dtype if name in FORMATS else np.dtype(name)).itemsize
