"""The table of ways to sum, which `Numerics.accumulate` names. `sums/loop.py` runs them."""

import dataclasses
from typing import Literal

from jaxconv.spec.accumulate.tensor_cores import GPUS

type AccumulateName = Literal[
    "fast", "winograd", "exact", "sequential", "v100", "a100", "ada", "h100", "b200"
]


@dataclasses.dataclass(frozen=True)
class AccumulateMode:
    """The properties of one way to sum.

    Attributes:
      is_portable: Whether the sum has the same bits on every backend.
      has_fixed_order: Whether its terms may not be reordered, or split between devices.
      rounds_once: Whether `round_sum` replaces the rounding to the accumulator.
      allows_winograd: Whether a back end may use Winograd's method.
      takes_complex: Whether the operands may be complex.
      takes_half_accumulator: Whether the accumulator may be float16 or bfloat16.
      emulates_gpu: Whether its name is a GPU's, whose tensor cores it emulates.
    """

    is_portable: bool = False
    has_fixed_order: bool = False
    rounds_once: bool = False
    allows_winograd: bool = False
    takes_complex: bool = False
    takes_half_accumulator: bool = False
    emulates_gpu: bool = False


_ON_TENSOR_CORES = AccumulateMode(
    is_portable=True, has_fixed_order=True, takes_half_accumulator=True, emulates_gpu=True
)
ACCUMULATE_MODES: dict[str, AccumulateMode] = {
    "fast": AccumulateMode(takes_complex=True),
    "winograd": AccumulateMode(allows_winograd=True, takes_complex=True),
    "exact": AccumulateMode(is_portable=True, rounds_once=True, takes_half_accumulator=True),
    "sequential": AccumulateMode(
        is_portable=True, has_fixed_order=True, takes_complex=True, takes_half_accumulator=True
    ),
    **dict.fromkeys(GPUS, _ON_TENSOR_CORES),
}
