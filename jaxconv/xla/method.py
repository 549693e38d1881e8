"""`Lowering`, `Method` and `Strategy`: how a tile is summed, and how that is chosen."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax

from jaxconv.numerics import rounding
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.geometry import Geometry
from jaxconv.xla.hardware import Arithmetic


@dataclasses.dataclass(frozen=True)
class Lowering:
    """One way to sum the products of a tile.

    Attributes:
      name: What `explain` calls it.
      run: Takes a channels-last window of x, then w (or, for a weight gradient, the cotangent),
        the tile's geometry and the method. Any padding left in that geometry is zeros.
      prepare: Rearranges w for `run`, once for all tiles.
      scratch: An upper bound on the elements that `run` allocates beside its result.
    """

    name: str
    run: Callable[[jax.Array, Any, Geometry, "Method"], jax.Array]
    scratch: Callable[[Geometry], int]
    prepare: Callable[[jax.Array], Any] = lambda w: w


@dataclasses.dataclass(frozen=True)
class Method:
    """A lowering, with the types and the precision that it runs in.

    Attributes:
      tile_positions: The most output positions in a tile, where small tiles are faster.
      is_library_call: Whether a GPU's or TPU's library runs it, which is best given whole arrays.
    """

    lowering: Lowering
    arithmetic: Arithmetic
    tile_positions: int | None = None
    is_library_call: bool = False

    @property
    def accumulator(self) -> str:
        return self.arithmetic.accumulator

    @property
    def keywords(self) -> dict[str, Any]:
        """Keyword arguments for a dot or a convolution."""
        return self.arithmetic.keywords

    def run(self, left: jax.Array, right: Any, geometry: Geometry) -> jax.Array:
        """Runs the lowering: once, or on each term of a split operand, from the smallest."""
        if (split := self.arithmetic.split) is None:
            return self.lowering.run(left, right, geometry, self)
        terms = rounding.bfloat16_terms((left, right)[split], "float32")[::-1]
        terms = [each.astype(self.arithmetic.operand_dtype) for each in terms]
        pairs = [(each, right) if split == 0 else (left, each) for each in terms]
        parts = [self.lowering.run(a, b, geometry, self) for a, b in pairs]
        return functools.reduce(operator.add, parts)


@dataclasses.dataclass(frozen=True)
class Strategy:
    """How an implementation picks its methods, from a spec and a platform.

    On a CPU a choice may read the geometry, the operands' formats and the accumulator, and nothing
    else: the bits of a sum must not change with the epilogue, the layout or the packing of weights.
    The gradients' choices also take the cotangent's dtype. With no method for the input gradient,
    that is made of forward convolutions.
    """

    forward: Callable[[ConvSpec, str], Method]
    weight_gradient: Callable[[ConvSpec, str, str], Method]
    default_workspace: int
    input_gradient: Callable[[ConvSpec, str, str], Method | None] = lambda *_: None
