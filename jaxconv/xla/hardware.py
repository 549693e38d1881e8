"""What a platform can multiply quickly and exactly."""

import functools
import pathlib
from collections.abc import Sequence

from jax import lax

from jaxconv.spec import formats


@functools.cache
def cpu_flags() -> frozenset[str]:
    """The instruction sets of this CPU, among other words. It is empty outside Linux."""
    cpuinfo = pathlib.Path("/proc/cpuinfo")
    return frozenset(cpuinfo.read_text().split() if cpuinfo.exists() else ())


def _cpu_multiplies_bfloat16() -> bool:
    """Whether this x86 CPU has bfloat16 dot products, which double a matmul's speed."""
    return "avx512_bf16" in cpu_flags()


def dot_arithmetic(
    operand_formats: Sequence[str], accumulator: str, platform: str
) -> tuple[str, lax.Precision]:
    """The narrowest type and precision in which a platform multiplies these operands exactly."""
    if accumulator == "int32":
        return operand_formats[0], lax.Precision.DEFAULT
    halves = {"cuda": formats.HALF_DTYPES, "cpu": ("bfloat16",) * _cpu_multiplies_bfloat16()}
    for name in (*halves.get(platform, ()), *["tf32"] * (platform == "cuda")):
        if accumulator == "float32" and all(formats.fits(each, name) for each in operand_formats):
            return formats.FORMATS[name].dtype.name, lax.Precision.DEFAULT
    return accumulator, lax.Precision.HIGHEST
