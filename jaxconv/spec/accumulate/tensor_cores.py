"""The table of NVIDIA's tensor cores. docs/tensor_cores.md describes their arithmetic."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, get_args

from jaxconv.spec import formats

type GpuName = Literal["v100", "a100", "ada", "h100", "b200"]

GPUS: tuple[GpuName, ...] = get_args(GpuName.__value__)
FP8 = ("float8_e4m3fn", "float8_e5m2")
_F16, _HALF, _TF32 = ("float16",), formats.HALF_DTYPES, ("tf32",)


@dataclasses.dataclass(frozen=True)
class Unit:
    """How a tensor core adds a block of exact products to its accumulator.

    It aligns them all to the largest exponent among them, truncates each, and adds exactly.

    Attributes:
      block: The products in one addition.
      kept_bits: The bits that each term keeps below the largest exponent.
      result_bits, rounding: The fraction bits of the sum, and how it is rounded to them.
      least_exponent: The least that the largest exponent is taken to be.
    """

    gpus: tuple[GpuName, ...]
    operands: tuple[str, ...]
    accumulator: str
    block: int
    kept_bits: int
    result_bits: int
    rounding: Literal["toward_zero", "nearest"]
    least_exponent: int = -126


UNITS = [
    Unit(("v100",), _F16, "float32", 4, 23, 23, "toward_zero"),
    Unit(("v100",), _F16, "float16", 4, 23, 10, "nearest", -19),
    Unit(("a100", "ada"), _HALF, "float32", 8, 24, 23, "toward_zero", -132),
    Unit(("a100", "ada"), _F16, "float16", 8, 24, 10, "nearest", -20),
    Unit(("a100", "ada"), _TF32, "float32", 4, 24, 23, "toward_zero", -132),
    Unit(("ada",), FP8, "float32", 16, 13, 13, "toward_zero"),
    Unit(("ada",), FP8, "float16", 16, 13, 10, "nearest"),
    Unit(("h100", "b200"), _HALF, "float32", 16, 25, 23, "toward_zero", -133),
    Unit(("h100", "b200"), _F16, "float16", 16, 25, 10, "nearest", -21),
    Unit(("h100", "b200"), _TF32, "float32", 8, 25, 23, "toward_zero", -133),
    Unit(("h100",), FP8, "float32", 32, 13, 13, "toward_zero"),
    Unit(("h100",), FP8, "float16", 32, 13, 10, "nearest"),
    Unit(("b200",), FP8, "float32", 32, 25, 23, "toward_zero"),
    Unit(("b200",), FP8, "float16", 32, 25, 10, "nearest"),
]


def _instruction_format(name: str) -> str:
    return "tf32" if name in ("float32", "xf32") else name


def read_as(operands: Sequence[str]) -> tuple[str, str]:
    """Returns the formats that a unit reads. Unless both are fp8, the narrower is widened."""
    a, b = map(_instruction_format, operands)
    if {a, b} <= {*FP8}:
        return a, b
    return (b, b) if formats.fits(a, b) else (a, a) if formats.fits(b, a) else (a, b)


def find_unit(gpu: str, operands: Sequence[str], accumulator: str) -> Unit | None:
    """Returns the unit that multiplies operands of these formats, if the GPU has one."""
    a, b = read_as(operands)
    own = (unit for unit in UNITS if gpu in unit.gpus and unit.accumulator == accumulator)
    found = next((unit for unit in own if {a, b} <= {*unit.operands}), None)
    return found if a == b or a in FP8 else None


def unit_for(gpu: str, operands: Sequence[str], accumulator: str) -> Unit:
    """Returns `find_unit`'s result, or raises ValueError with what the GPU lacks."""
    own = [unit for unit in UNITS if gpu in unit.gpus]
    known = list(dict.fromkeys(name for unit in own for name in unit.operands))
    fix = f"round them first, with operands= one of {', '.join(map(repr, known))}"
    for name in operands:
        if _instruction_format(name) not in known:
            shown = "float32 or tf32" if _instruction_format(name) == "tf32" else name
            raise ValueError(f"The tensor cores of {gpu!r} take no {shown} operands; {fix}.")
    if unit := find_unit(gpu, operands, accumulator):
        return unit
    a, b = read_as(operands)
    if find_unit(gpu, operands, "float32") is None:
        raise ValueError(f"The tensor cores of {gpu!r} cannot multiply {a} by {b}; {fix}.")
    raise ValueError(
        f"The tensor cores of {gpu!r} have no accumulator={accumulator!r} for {a} operands; "
        "pass accumulator='float32'."
    )


def tangent_format(gpu: str, operands: Sequence[str], wanted: str | None) -> str:
    """Returns the format that a tangent or a cotangent is rounded to, to meet these operands.

    That is `wanted`, if the GPU has it and no operand would be rounded again. Otherwise it is the
    operands' own, or bfloat16 for fp8, whose range is too small for unscaled gradients.
    """
    is_fp8 = {*operands} <= {*FP8}
    if wanted and find_unit(gpu, (wanted, wanted), "float32"):
        holds_them = all(formats.fits(name, wanted) for name in operands)
        if holds_them or (is_fp8 and wanted in FP8):
            return "xf32" if wanted == "float32" else wanted
    a, b = operands
    return "bfloat16" if is_fp8 else a if formats.fits(b, a) else b
