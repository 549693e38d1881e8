"""Every n-th output of a sum, as a smaller sum that is still a batch of matmuls.

An output's flat position is a part that depends on its batch, plus a part from x's own labels (its
row), plus one from w's (its column). It is wanted if they add up to a multiple of n. So within a
batch, all the rows with one remainder meet the same columns, and each such class is a matmul.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv.spec import symbolic
from jaxconv.spec.summation import Rule, Sum


@dataclasses.dataclass(frozen=True)
class Lookup(Rule):
    """One coordinate of the flat positions in `table`, which has an axis for each input."""

    table: np.ndarray = dataclasses.field(compare=False)
    stride: int


def sampled(problem: Sum, every: int) -> tuple[Sum, np.ndarray]:
    """Returns the smaller sum, with axes (class, row, column), and each output's place in order.

    Classes are padded to one size. The padding's outputs have the place -1.
    """
    shape = problem.shape(problem.y)
    every = min(every, math.prod(shape))
    strides = {label: math.prod(shape[i + 1 :]) for i, label in enumerate(problem.y)}
    of_x, of_w = problem.looped(problem.x), problem.looped(problem.w)
    kinds = {
        label: "class" if label in of_x and label in of_w else "row" if label in of_x else "column"
        for label in problem.y
    }

    def offsets(kind: str) -> np.ndarray:
        found = np.zeros(1, np.int64)
        for label in (label for label in problem.y if kinds[label] == kind):
            found = np.add.outer(found, np.arange(problem.sizes[label]) * strides[label]).ravel()
        return found

    batches = offsets("class")
    (row_rests, rows), (column_rests, columns) = (
        _by_remainder(offsets(kind), every) for kind in ("row", "column")
    )
    needed = -np.add.outer(batches, row_rests) % every
    partner = np.searchsorted(column_rests, needed) % len(column_rests)
    batch, row_class = np.nonzero(column_rests[partner] == needed)
    tables = {
        "class": batches[batch],
        "row": rows[row_class],
        "column": columns[partner[batch, row_class]],
    }
    row, column = tables["row"][:, :, None], tables["column"][:, None, :]
    places = np.where(
        (row < 0) | (column < 0), -1, (tables["class"][:, None, None] + row + column) // every
    )
    lookups = tuple(
        Lookup(
            label,
            problem.sizes[label],
            tuple(dict.fromkeys(("class", kind))),
            tables[kind].clip(0).astype(np.int32),
            strides[label],
        )
        for label, kind in kinds.items()
    )
    y = ("class", "row", "column")
    loops = (
        *zip(y, places.shape, strict=True),
        *(loop for loop in problem.loops if loop[0] not in problem.y),
    )
    return dataclasses.replace(problem, loops=loops, y=y, rules=problem.rules + lookups), places


def every_nth(whole: jax.Array, every: int) -> jax.Array:
    """Returns `whole.ravel()[::every]`, in a form whose transpose only moves values.

    XLA's partitioner gets a strided slice's transpose wrong, and a gather's flushes subnormals.
    """
    count = symbolic.ceil_div(whole.size, every)
    if not symbolic.is_any(whole.size):
        every = min(every, max(whole.size, 1))
    padding = [(0, count * every - whole.size, 0)]
    padded = jax.lax.pad(whole.ravel(), jnp.zeros((), whole.dtype), padding)
    return padded.reshape(count, every)[:, 0]


def _by_remainder(offsets: np.ndarray, every: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the remainders that occur, sorted, and a row of offsets for each, padded with -1."""
    offsets = offsets[np.argsort(offsets % every, kind="stable")]
    rests, counts = np.unique(offsets % every, return_counts=True)
    table = np.full((len(rests), counts.max()), -1)
    table[np.arange(counts.max()) < counts[:, None]] = offsets
    return rests, table
