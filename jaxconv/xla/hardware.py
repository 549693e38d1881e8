"""What a platform can multiply quickly and exactly."""

import functools
import pathlib
from collections.abc import Sequence

from jax import lax

from jaxconv.spec import formats


@functools.cache
def cpu_flags() -> frozenset[str]:
    """Returns the words of /proc/cpuinfo, which include the CPU's flags. Empty outside Linux."""
    cpuinfo = pathlib.Path("/proc/cpuinfo")
    return frozenset(cpuinfo.read_text().split() if cpuinfo.exists() else ())


def _fast_formats(platform: str) -> tuple[str, ...]:
    """Returns the formats that a platform multiplies faster than float32, narrowest first."""
    if platform == "cuda":
        return (*formats.HALF_DTYPES, "tf32")
    if platform == "cpu" and "avx512_bf16" in cpu_flags():
        return ("bfloat16",)
    return ()


def dot_arithmetic(
    operand_formats: Sequence[str], accumulator: str, platform: str
) -> tuple[str, lax.Precision]:
    """Returns the narrowest dtype and precision in which these operands multiply exactly."""
    if accumulator == "int32":
        return operand_formats[0], lax.Precision.DEFAULT
    for name in _fast_formats(platform):
        if accumulator == "float32" and all(formats.fits(each, name) for each in operand_formats):
            return formats.FORMATS[name].dtype.name, lax.Precision.DEFAULT
    return accumulator, lax.Precision.HIGHEST
