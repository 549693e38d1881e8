"""What a platform can multiply quickly and exactly."""

import dataclasses
import functools
import pathlib
from collections.abc import Sequence

from jax import lax

from jaxconv.spec import formats
from jaxconv.spec.numerics import Numerics

_TENSOR_CORE_FORMATS = {
    "cuda": (*formats.HALF_DTYPES, "tf32"),
    "rocm": formats.HALF_DTYPES,
    "tpu": ("bfloat16",),
}
ACCELERATORS = tuple(_TENSOR_CORE_FORMATS)


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """The types and the precision in which a dot or a convolution is asked of XLA.

    Attributes:
      operand_dtype: The type that both operands are given in. It holds them exactly.
      rounded_to: A half-precision type that the library rounds its float32 sums to, if any.
      split: The position of a float32 operand that is multiplied as three bfloat16 terms, if any.
    """

    operand_dtype: str
    accumulator: str
    precision: lax.Precision = lax.Precision.HIGHEST
    rounded_to: str | None = None
    split: int | None = None

    @property
    def keywords(self) -> dict[str, object]:
        result = self.rounded_to or self.accumulator
        return {"precision": self.precision, "preferred_element_type": result}

    def dtype_of(self, position: int) -> str:
        """Returns the type that an operand is converted to, before it is split."""
        return self.accumulator if position == self.split else self.operand_dtype

    def __str__(self) -> str:
        operands = f"{self.operand_dtype} operands"
        if self.operand_dtype == "float32":
            operands += f" at {self.precision.name.lower()} precision"
        if self.split is not None:
            operands += ", one of them in three terms"
        rounded = f" that the library rounds to {self.rounded_to}" if self.rounded_to else ""
        return f"{operands}, {self.accumulator} sums{rounded}"


@functools.cache
def cpu_flags() -> frozenset[str]:
    """Returns the words of /proc/cpuinfo, which include the CPU's flags. Empty outside Linux."""
    cpuinfo = pathlib.Path("/proc/cpuinfo")
    return frozenset(cpuinfo.read_text().split() if cpuinfo.exists() else ())


def _fast_format(operand_formats: Sequence[str], platform: str) -> str | None:
    """Returns the narrowest format that holds the operands and multiplies faster than float32."""
    has_bfloat16 = platform == "cpu" and "avx512_bf16" in cpu_flags()
    fast = _TENSOR_CORE_FORMATS.get(platform, ("bfloat16",) if has_bfloat16 else ())
    return next((name for name in fast if _all_fit(operand_formats, name)), None)


def _all_fit(operand_formats: Sequence[str], name: str) -> bool:
    return all(formats.fits(each, name) for each in operand_formats)


def dot_arithmetic(
    operand_formats: Sequence[str], accumulator: str, platform: str
) -> tuple[str, lax.Precision]:
    """Returns the narrowest dtype and precision in which these operands multiply exactly."""
    if accumulator == "int32":
        # No library multiplies other pairs of integers as they are.
        return "int8" if {*operand_formats} == {"int8"} else "int32", lax.Precision.DEFAULT
    if accumulator == "float32" and (name := _fast_format(operand_formats, platform)):
        return formats.FORMATS[name].dtype.name, lax.Precision.DEFAULT
    if accumulator == "float32" and platform == "tpu" and _all_fit(operand_formats, "float16"):
        return "float16", lax.Precision.HIGHEST  # At any less, a TPU would round them to bfloat16.
    return accumulator, lax.Precision.HIGHEST


def follows_lax(numerics: Numerics, platform: str) -> bool:
    """Returns whether XLA may treat a call as it treats `lax`'s: at its precision, and fused."""
    return numerics.precision is not None and platform != "cpu"


def on_accelerator(
    operand_formats: Sequence[str],
    numerics: Numerics,
    platform: str,
    next_rounding: str | None,
    *,
    may_split: bool,
) -> Arithmetic:
    """Returns the fastest arithmetic that keeps the numerics.

    `next_rounding` is the format that each sum is rounded straight to, to nearest, if there is one.
    """
    accumulator = numerics.accumulator
    dtype, precision = dot_arithmetic(operand_formats, accumulator, platform)
    if as_lax := follows_lax(numerics, platform):
        precision = lax.Precision(numerics.precision)
    if accumulator != "float32" or platform not in ACCELERATORS:
        return Arithmetic(dtype, accumulator, precision)
    if next_rounding in formats.HALF_DTYPES and _all_fit(operand_formats, next_rounding):
        is_exact = _fast_format([next_rounding], platform) or as_lax
        precision = precision if is_exact else lax.Precision.HIGHEST
        return Arithmetic(next_rounding, accumulator, precision, rounded_to=next_rounding)
    if may_split and dtype == accumulator and precision is lax.Precision.HIGHEST and not as_lax:
        for position in (0, 1):
            if name := _fast_format(["bfloat16", operand_formats[1 - position]], platform):
                dtype = formats.FORMATS[name].dtype.name
                return Arithmetic(dtype, accumulator, lax.Precision.DEFAULT, split=position)
    return Arithmetic(dtype, accumulator, precision)
