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
      specials: "ieee", "fn" (no inf, and the top code is NaN), "fnuz" (no inf, the code of -0 is
        NaN, and the bias is one more), "fnu" (NaN, but no inf, sign or zero), or "finite".
      truncates: Whether it rounds toward zero where the others round to nearest.
    """

    name: str
    exponent_bits: int
    fraction_bits: int
    dtype: np.dtype
    specials: Literal["ieee", "fn", "fnuz", "fnu", "finite"] = "ieee"
    truncates: bool = False

    @property
    def max_exponent(self) -> int:
        return 2 ** (self.exponent_bits - 1) - (self.specials not in ("fn", "finite"))

    @property
    def min_exponent(self) -> int:
        return 2 - 2 ** (self.exponent_bits - 1) - (self.specials in ("fnuz", "fnu"))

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
            and other.specials in ("ieee", self.specials, "fn" if self.specials == "finite" else "")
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
        Format("float8_e4m3", 4, 3, np.dtype(ml_dtypes.float8_e4m3)),
        Format("float8_e3m4", 3, 4, np.dtype(ml_dtypes.float8_e3m4)),
        Format("float8_e8m0fnu", 8, 0, np.dtype(ml_dtypes.float8_e8m0fnu), "fnu"),
        Format("float6_e2m3fn", 2, 3, np.dtype(ml_dtypes.float6_e2m3fn), "finite"),
        Format("float6_e3m2fn", 3, 2, np.dtype(ml_dtypes.float6_e3m2fn), "finite"),
        Format("float4_e2m1fn", 2, 1, np.dtype(ml_dtypes.float4_e2m1fn), "finite"),
    )
}
E8M0 = "float8_e8m0fnu"
FP6_DTYPES = ("float6_e2m3fn", "float6_e3m2fn")
# The least and the greatest value of each integer format that floats can be rounded to.
INTEGER_FORMATS = {"int8": (-128, 127), "uint8": (0, 255), "int4": (-8, 7), "uint4": (0, 15)}
# An array of one of these types is widened as it is read. Each is under a byte, or has no zero.
READ_AS = dict.fromkeys((*FP6_DTYPES, "float4_e2m1fn"), "float8_e4m3fn")
READ_AS |= {E8M0: "float32", "int4": "int8", "uint4": "uint8"}
HALF_DTYPES = ("float16", "bfloat16")
ARITHMETIC_DTYPES = ("float64", "float32", *HALF_DTYPES)
FP8_DTYPES = tuple(name for name in FORMATS if name.startswith("float8") and name != E8M0)
FLOAT_DTYPES = ARITHMETIC_DTYPES + FP8_DTYPES
STORED_FLOATS = (*FLOAT_DTYPES, *(name for name in READ_AS if name in FORMATS))
BYTE_INTEGERS = ("uint8", "int8")
INTEGER_DTYPES = (*INTEGER_FORMATS, "int32")
COMPLEX_DTYPES = ("complex64", "complex128")
OPERAND_DTYPES = (*FLOAT_DTYPES, *BYTE_INTEGERS, *COMPLEX_DTYPES)
DTYPES = STORED_FLOATS + INTEGER_DTYPES + COMPLEX_DTYPES


def dtype_name(argument: str, value: object, options: Sequence[str] = STORED_FLOATS) -> str:
    """Returns the name of a type that was given as a dtype or by name."""
    if not isinstance(value, str):
        try:
            # NumPy would read None as float64.
            value = np.dtype(cast(DTypeLike, "None" if value is None else value)).name
        except (TypeError, ValueError):
            raise TypeError(
                f"{argument}={value!r} is not a dtype; pass one of {', '.join(options)}."
            ) from None
    if is_integer(value) and not {*options} & {*INTEGER_DTYPES}:
        raise ValueError(
            f"{argument}={value!r} is an integer type, but the input is floating point; pass one "
            f"of {', '.join(options)}."
        )
    return checks.choice(argument, value, options)


def array_dtype(argument: str, array: Shaped, options: Sequence[str] = FLOAT_DTYPES) -> str:
    """Returns the name of the type that an array is read as, which must be one of `options`."""
    name = str(array.dtype)
    if read_as(name) not in options:
        example = "float32" if "float32" in options else options[-1]
        fix = f"convert it to one of {', '.join(options)}, for example with {argument}.astype"
        fix += f"({example!r})"
        if name in COMPLEX_DTYPES:  # Converting would drop the imaginary part.
            fix = f"pass its real and imaginary parts apart, as one of {', '.join(options)}"
        raise TypeError(f"{argument} has dtype {name}; {fix}.")
    return read_as(name)


def read_as(dtype: str) -> str:
    return READ_AS.get(dtype, dtype)


def is_integer(dtype: str) -> bool:
    return dtype.startswith(("int", "uint"))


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
    return "int32" if is_integer(dtype) else dtype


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
