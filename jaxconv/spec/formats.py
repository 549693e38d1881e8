"""The floating-point formats that values can be rounded to."""

import dataclasses
from typing import Any

import ml_dtypes
import numpy as np

from jaxconv.spec import checks


@dataclasses.dataclass(frozen=True)
class Format:
    """An IEEE-style binary format. `dtype` is the narrowest array type that holds it."""

    name: str
    exponent_bits: int
    fraction_bits: int
    dtype: np.dtype

    @property
    def max_exponent(self) -> int:
        return 2 ** (self.exponent_bits - 1) - 1

    @property
    def min_exponent(self) -> int:
        return 1 - self.max_exponent

    @property
    def largest(self) -> float:
        return (2 - 2.0**-self.fraction_bits) * 2.0**self.max_exponent

    @property
    def smallest(self) -> float:
        return 2.0 ** (self.min_exponent - self.fraction_bits)

    def fits_in(self, other: "Format") -> bool:
        return (
            self.exponent_bits <= other.exponent_bits and self.fraction_bits <= other.fraction_bits
        )


FORMATS = {
    entry.name: entry
    for entry in (
        Format("float64", 11, 52, np.dtype(np.float64)),
        Format("float32", 8, 23, np.dtype(np.float32)),
        Format("tf32", 8, 10, np.dtype(np.float32)),
        Format("float16", 5, 10, np.dtype(np.float16)),
        Format("bfloat16", 8, 7, np.dtype(ml_dtypes.bfloat16)),
    )
}
DTYPES = tuple(name for name, entry in FORMATS.items() if entry.dtype.name == name)
HALF_DTYPES = ("float16", "bfloat16")


def _name(argument: str, value: Any, options: tuple[str, ...]) -> str:
    if not isinstance(value, str):
        try:
            value = np.dtype(value).name
        except (TypeError, ValueError):
            raise TypeError(
                f"{argument}={value!r} is not a dtype; pass one of {', '.join(options)}."
            ) from None
    return checks.choice(argument, value, options)


def format_name(argument: str, value: Any) -> str:
    """The name of a format that was given as a dtype or by name."""
    return _name(argument, value, tuple(FORMATS))


def dtype_name(argument: str, value: Any) -> str:
    """As `format_name`, for formats that arrays can be stored in."""
    if _is_integer_dtype(value):
        raise ValueError(
            f"{argument}={np.dtype(value).name!r} is an integer type, but the input is floating "
            f"point; pass one of {', '.join(DTYPES)}."
        )
    return _name(argument, value, DTYPES)


def _is_integer_dtype(value: Any) -> bool:
    try:
        return np.dtype(value).kind in "iub"
    except (TypeError, ValueError):
        return False


def array_dtype(argument: str, array: Any) -> str:
    name = str(array.dtype)
    if name not in DTYPES:
        raise TypeError(
            f"{argument} has dtype {name}; convert it to one of {', '.join(DTYPES)}, for example "
            f"with {argument}.astype('float32')."
        )
    return name


def promote(*dtypes: str) -> str:
    """The narrowest dtype that holds all of these formats."""
    return next(
        name
        for name in reversed(DTYPES)
        if all(FORMATS[dtype].fits_in(FORMATS[name]) for dtype in dtypes)
    )


def after_rounding(dtype: str, target: str | None) -> str:
    """A format that holds every value of `dtype` once it is rounded to `target`."""
    return dtype if target is None or FORMATS[dtype].fits_in(FORMATS[target]) else target


def itemsize(name: str) -> int:
    return FORMATS[name].dtype.itemsize
