"""`Lowering`, `Method` and `Strategy`: how a tile is summed, and how that is chosen."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.geometry import Geometry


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
      operand_dtype: The type that both operands are given in. It holds them exactly.
      tile_positions: The most output positions in a tile, where small tiles are faster.
    """

    lowering: Lowering
    operand_dtype: str
    accumulator: str
    precision: lax.Precision = lax.Precision.HIGHEST
    tile_positions: int | None = None

    @property
    def arithmetic(self) -> dict[str, Any]:
        """Keyword arguments for a dot or a convolution."""
        return {"precision": self.precision, "preferred_element_type": self.accumulator}


@dataclasses.dataclass(frozen=True)
class Strategy:
    """How an implementation picks its methods, from a spec and a platform.

    A choice may read the geometry, the operands' formats and the accumulator, and nothing else:
    the bits of a sum must not change with the epilogue, the layout or the packing of weights.
    """

    forward: Callable[[ConvSpec, str], Method]
    weight_gradient: Callable[[ConvSpec, str], Method]
    default_workspace: int
