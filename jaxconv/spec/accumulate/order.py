"""`SumOrder`: the order in which a kernel gives the terms of a sum to a tensor core."""

import dataclasses
from collections.abc import Mapping
from typing import Literal, get_args

from jaxconv.spec import checks

type TapsName = Literal["hopper", "inside", "outside"]

_LARGEST = 2**16


@dataclasses.dataclass(frozen=True)
class SumOrder:
    """The order of a tensor core's sums. The default is that of jaxconv's Hopper kernel.

    A kernel's loop takes one block of channels, of one tap, at each step. A contraction has no
    taps, and its channels are the values of its summed indices.

    Attributes:
      channel_block: The channels in a step. A short last block is filled with zeros.
      taps: Whether the loop over taps is "inside" or "outside" that over the blocks of channels.
        "hopper" has only the H tap inside.
      split_k: The number of partial sums. They are then added in order, in float32.
      interleave: Whether the partial sums take blocks of channels in turn. If not, each takes a
        run of consecutive steps.
      promote_every: After this many terms, zero fill included, the accumulator is added to a
        float32 sum and cleared. fp8 kernels often do so after 128.
    """

    channel_block: int = 32
    taps: TapsName = "hopper"
    split_k: int = 1
    interleave: bool = False
    promote_every: int | None = None

    def __post_init__(self) -> None:
        for name in ("channel_block", "split_k"):
            if (value := checks.integer(name, getattr(self, name), least=1)) > _LARGEST:
                raise ValueError(f"{name}={value} is too large; pass at most {_LARGEST}.")
        checks.choice("taps", self.taps, get_args(TapsName.__value__))
        checks.boolean("interleave", self.interleave)
        checks.optional_integer("promote_every", self.promote_every, least=1)


def parse_order(order: object) -> SumOrder | None:
    """Returns a `SumOrder` from one or from a table of its fields. The default becomes None."""
    if isinstance(order, Mapping):
        checks.known_keys(order, list(SumOrder.__dataclass_fields__))
        order = SumOrder(**order)
    if not isinstance(order, SumOrder | None):
        raise TypeError(
            f"order={order!r}; pass a jaxconv.SumOrder, or a table of its fields such as "
            "{channel_block=64, split_k=2}."
        )
    return None if order == SumOrder() else order
