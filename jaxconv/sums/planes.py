"""How many digits of each operand go into one exact dot, and in what type."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.spec.contract import ContractSpec
from jaxconv.sums import digits
from jaxconv.xla import hardware


@dataclasses.dataclass(frozen=True)
class Planes:
    """A way to cut operands into planes: arrays of integers, each of some adjacent digits.

    Attributes:
      x_digits, w_digits: The digits in one plane.
      group: A dot takes this many planes of w, while there are that many: wide dots are faster.
      most_terms: A dot of this many terms is exact, and each of its `limbs` is at most 2**30.
      reach: How many limbs further than those of single digits its `limbs` may reach.
    """

    name: str
    dtype: str
    sum_dtype: str
    x_digits: int
    w_digits: int
    group: int
    most_terms: int
    reach: int

    def arithmetic(self) -> contextlib.AbstractContextManager:
        """Returns the context that planes must be made and multiplied in."""
        return jax.enable_x64() if self.dtype == "float64" else contextlib.nullcontext()

    def cut(self, values: jax.Array, exponent: jax.Array, count: int) -> jax.Array:
        """Returns the plane of `count` digits whose unit is 2**exponent."""
        plane = digits.digit(values, exponent).astype(self.dtype)
        for i in range(1, count):
            plane += digits.digit(values, exponent + 8 * i).astype(self.dtype) * 256**i
        return plane

    def limbs(self, sums: jax.Array) -> jax.Array:
        """Returns what a stack of dots, with adjacent planes of w, adds to each limb."""
        if self.sum_dtype == "int32":
            return sums
        high = jnp.floor(sums * 2.0**-24)
        low, high = (each.astype(np.int32) for each in (sums - high * 2.0**24, high))
        others = [(0, 0, 0)] * (sums.ndim - 1)
        low, high = (
            lax.pad(each, np.int32(0), [(first, 3 - first, self.w_digits - 1), *others])
            for each, first in ((low, 0), (high, 3))
        )
        return low + high


INT8 = Planes("exact dots of 8-bit digits", "int8", "int32", 1, 1, 4, 2**16, 0)
# A product is just over 2**38 at most, so every partial sum is an integer below 2**53.
FLOAT64 = Planes("exact float64 dots of digits", "float64", "float64", 3, 2, 2, 2**14, 3)


def choose(spec: ContractSpec, platform: str) -> Planes:
    """Returns the faster kind. Without VNNI, six int8 dots on x86 cost more than one in float64."""
    flags = hardware.cpu_flags()
    is_slow = platform == "cpu" and "avx2" in flags and not flags & {"avx_vnni", "avx512_vnni"}
    return FLOAT64 if is_slow and spec.sum.terms >= 256 else INT8
