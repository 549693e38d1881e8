"""A kernel that drops a history's oldest frame and appends a new one, in the same memory."""

import functools
import math
from typing import NamedTuple

import jax

from jaxconv.cpu import runtime
from jaxconv.cpu.codegen import ir
from jaxconv.cpu.codegen.host import Host
from jaxconv.cpu.codegen.ir import Function, Pointer, Value
from jaxconv.cpu.layer import cdiv
from jaxconv.cpu.runtime import Kernel

_BYTES_PER_TASK, _BYTES_PER_WORKER = 2**15, 2**19


class _Rows(NamedTuple):
    """A history as a `number` of rows of `frames` frames, each of `size` bytes."""

    number: int
    frames: int
    size: int


def _write_task(
    rows: _Rows, block: int, f: Function, buffers: dict[str, Value], index: Value, _: Pointer
) -> None:
    length, first = rows.frames * rows.size, index * block
    count = ir.minimum(rows.number - first, block)
    history = Pointer(buffers["next"], "i8") + first * length
    x = Pointer(buffers["x"], "i8") + first * rows.size
    # One move serves all the rows. Each then ends with the next row's first frame, until x's comes.
    history.copy_from(history + rows.size, count * length - rows.size)
    for row in f.range(count):
        (history + (row * length + length - rows.size)).copy_from(x + row * rows.size, rows.size)


def _kernel(rows: _Rows, host: Host) -> Kernel:
    block = max(_BYTES_PER_TASK // (rows.frames * rows.size), 1)
    stage = cdiv(rows.number, block), functools.partial(_write_task, rows, block)
    workers = min(host.cores, cdiv(math.prod(rows), _BYTES_PER_WORKER))
    return Kernel(("history", "x", "y", "next"), [stage], workers, 0)


def shifted(history: jax.Array, x: jax.Array, y: jax.Array, axis: int) -> jax.Array:
    """Returns the next history, given one frame.

    y is not read. It makes this run after the convolution, so that XLA needs no copy.
    """
    size = math.prod(history.shape[axis + 1 :]) * history.dtype.itemsize
    rows = _Rows(math.prod(history.shape[:axis]), history.shape[axis], size)
    result = jax.ShapeDtypeStruct(history.shape, history.dtype)
    return runtime.call(_kernel, rows, [history, x, y], [result], in_place=True)[0]
