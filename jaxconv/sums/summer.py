"""`Summer`, the interface of a way to sum, and helpers that those share."""

import dataclasses
import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxconv.numerics import bits, rounding
from jaxconv.spec import formats
from jaxconv.spec.contract import ContractSpec
from jaxconv.spec.summation import Sum
from jaxconv.sums.blocks import Block
from jaxconv.xla.tiles import Box

# Calls a function of (x's block, w's block, carry) for each chunk of the terms, in their order.
type Fold = Callable[[Callable[[Block, Block, Any], Any], Any], Any]


@dataclasses.dataclass(frozen=True)
class Summer:
    """One way to sum the terms of a tile of outputs.

    Attributes:
      name: What `explain` calls it.
      total: Takes a `Fold`, the tile's shape and the scratch. Returns the sums, in the accumulator
        widened to 32 bits or more, and the scratch. A kernel has `of_tile` in its place.
      scratch: Makes, for a shape of tile, the memory that passes from each tile to the next.
      term_bytes: A bound on the memory for each unfolded element of x, and of w.
      output_bytes: A bound on the memory for each output, apart from the epilogue's.
      most_terms: The most terms in one chunk.
      cpu_tile_bytes: The tile size that is fastest on a CPU, because it stays in cache.
      one_dot_bytes: If a chunk is a single dot, the memory of a plain einsum with no tiles.
      of_tile: Returns a box of the sums, from the whole of x and w.
      fixed_bytes: The memory that `of_tile` needs for any box.
    """

    name: str
    total: Callable[[Fold, tuple[int, ...], Any], tuple[jax.Array, Any]] | None
    term_bytes: tuple[int, int]
    output_bytes: int
    most_terms: int | None = None
    scratch: Callable[[tuple[int, ...]], Any] = lambda shape: ()
    cpu_tile_bytes: float = math.inf
    one_dot_bytes: float = math.inf
    of_tile: Callable[[jax.Array, jax.Array, Box], jax.Array] | None = None
    fixed_bytes: int = 0


# Returns a back end's own summer for a spec, to use in place of the pure-JAX one.
type KernelFor = Callable[[ContractSpec], Summer] | None


def dot(
    x: jax.Array,
    x_labels: Sequence[str],
    w: jax.Array,
    w_labels: Sequence[str],
    labels: Sequence[str],
    dtype: str,
    precision: jax.lax.Precision | None = None,
) -> jax.Array:
    """Returns x * w summed over what is not in `labels`, with size 1 along labels both lack."""
    if any(label not in labels for label in {*x_labels} ^ {*w_labels}):
        x, w = x.astype(dtype), w.astype(dtype)  # einsum sums these first, in the operand's type.
    # einsum orders summed axes by letter. Following x's order spares it a transpose.
    letters = dict(zip(dict.fromkeys([*x_labels, *w_labels]), string.ascii_letters, strict=False))
    left, right, result = (
        "".join(letters.get(label, "") for label in each) for each in (x_labels, w_labels, labels)
    )
    total = jnp.einsum(
        f"{left},{right}->{result}", x, w, precision=precision, preferred_element_type=dtype
    )
    return jnp.expand_dims(total, [i for i, label in enumerate(labels) if label not in letters])


def aligned(array: jax.Array, labels: tuple[str, ...], problem: Sum) -> jax.Array:
    """Returns the array with an axis for each summed label, then each output label.

    Those that it lacked have size 1.
    """
    order = (*problem.summed, *problem.y)
    array = array.transpose([labels.index(label) for label in order if label in labels])
    return jnp.expand_dims(array, [i for i, label in enumerate(order) if label not in labels])


def portable_operand(block: Block, spec: ContractSpec, position: int) -> jax.Array:
    """Returns an operand rounded to its format, with subnormals kept, in at least 32 bits."""
    values = block.values
    if values.dtype.kind == "c":
        return values.conj() if spec.conjugate[position] else values
    values = bits.recast(values, formats.widened(values.dtype.name))
    values = rounding.round_to(values, spec.numerics.operands[position])
    return (
        values if values.dtype == spec.epilogue_dtype else bits.recast(values, spec.epilogue_dtype)
    )
