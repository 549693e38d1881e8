"""Runs the Hopper kernels on a CPU, in Pallas's GPU interpreter."""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback

from jaxconv import jax_internals
from jaxconv.dispatch.target import current_interpreter
from jaxconv.jax_internals import Private
from jaxconv.oracle.rounding import widen
from jaxconv.oracle.tensor_cores.arrays import Operand, add_products
from jaxconv.spec.accumulate.tensor_cores import unit_for
from jaxconv.spec.target import Interpreter
from jaxconv.testing import stepping


@contextlib.contextmanager
def interpret_pallas() -> Iterator[None]:
    """Runs `implementation="pallas"` in Pallas's GPU interpreter, which needs no GPU.

    It takes a few milliseconds for each step of each tile, so keep shapes small. A data race in a
    kernel is an error. JAX's interpreter is patched while a kernel runs, and leaving the context
    waits for the kernels that were started in it.
    """
    with current_interpreter(_interpreter()):
        try:
            try:
                yield
            except Exception:
                jax.effects_barrier()
                raise
            jax.effects_barrier()
        except jax.errors.JaxRuntimeError:  # Without a reset, every later kernel would fail too.
            Private.RESET_INTERPRETER.get()()
            Private.CLEAR_EFFECT_TOKENS.get()()
            _PATCHES.release(everyone=True)
            raise


@functools.cache
def _interpreter() -> Interpreter:
    from jax.experimental.pallas import mosaic_gpu as plgpu

    for name in Private:  # A moved name fails here, and not inside one of XLA's callbacks.
        name.get()
    effects = frozenset(Private.INTERPRETER_EFFECTS.get()())
    # Never undone: a pullback from `jax.vjp` can trace a `jax.checkpoint` after the context ends.
    for effect in effects:
        Private.ALLOW_EFFECT_IN_CHECKPOINT.get()(type(effect))
    return Interpreter(
        plgpu.InterpretGPUParams(detect_races=True),
        effects,
        # Given the kernel's inputs, a device cannot take its turn before it has exchanged halos.
        before_kernel=functools.partial(io_callback, _PATCHES.acquire, None, ordered=True),
        after_kernel=functools.partial(io_callback, _after_kernel, None, ordered=True),
    )


def _after_kernel() -> None:
    _PATCHES.release()
    if jax_internals.races_found():  # Before JAX 0.12, the interpreter only prints races.
        raise RuntimeError("The interpreted kernel has a data race; see the accesses above.")


class _Patches:
    """Patches JAX's interpreter while any device runs one of jaxconv's kernels.

    Kernels hold the patches, because a compiled function can run after its context has ended.
    Devices take turns, because the interpreter resets every device when one starts a block.
    """

    def __init__(self) -> None:
        self._lock, self._holders, self._undo = threading.Lock(), 0, contextlib.ExitStack()

    def acquire(self, *_inputs: jax.Array) -> None:
        with self._lock:
            if not self._holders:
                self._apply()
            self._holders += 1
        self._turn.acquire()

    def release(self, everyone: bool = False) -> None:
        with self._lock:
            self._holders = 0 if everyone else max(self._holders - 1, 0)
            if not self._holders:
                self._undo.close()

    def _apply(self) -> None:
        turn = self._turn = threading.Semaphore()
        end, fail = Private.END_KERNEL.get(), Private.FAIL_KERNEL.get()

        def end_turn(memory: object) -> None:
            end(memory)
            turn.release()

        def wake_and_fail(*args: object, top_level: bool = True) -> None:
            turn.release(jax.device_count("cpu"))
            fail(*args, top_level=top_level)
            if top_level:  # This device will not reach `_after_kernel`.
                self.release()

        numpy = types.SimpleNamespace(**vars(np) | {"matmul": _Product})
        Private.END_KERNEL.patch(end_turn, self._undo)
        Private.FAIL_KERNEL.patch(wake_and_fail, self._undo)
        Private.RUN_WARPGROUP.patch(_run_warpgroup, self._undo)
        Private.INTERPRETER_NUMPY.patch(numpy, self._undo)
        Private.READ_BUFFER.patch(_fill_below_zero(Private.READ_BUFFER.get()), self._undo)


_PATCHES = _Patches()


def _run_warpgroup(jaxpr: object, consts: object, *arguments: object) -> None:
    """Runs a warpgroup in Python, where its waits cannot block XLA's threads."""
    with jax.default_device(jax.devices("cpu")[0]):
        stepping.evaluate(jaxpr, *arguments, consts=consts)


class _Product:
    """Stands for `a @ b` in the interpreter's `accumulator + np.matmul(a, b)`.

    A wgmma's accumulator is one more term of each block's sum, so the two cannot be taken apart.
    """

    __array_ufunc__ = None  # NumPy then leaves the addition to `__radd__`.

    def __init__(self, a: np.ndarray, b: np.ndarray, dtype: np.dtype) -> None:
        self._a, self._b = a, b

    def __radd__(self, accumulator: np.ndarray) -> np.ndarray:
        return _wgmma(self._a, self._b, accumulator)


def _wgmma(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Returns c + a @ b, as an H100 computes it."""
    # Much of a tile may be padding, and a row or column of zeros changes no finite sum.
    is_finite = np.isfinite(a).all() and np.isfinite(b).all()
    rows = np.flatnonzero(a.view(np.int16).any(axis=1) | ~is_finite)
    columns = np.flatnonzero(b.view(np.int16).any(axis=0) | ~is_finite)
    total, used, format = np.array(c), np.ix_(rows, columns), a.dtype.name
    left, right = (Operand.of(_widened(each), format) for each in (a[rows].T, b[:, columns]))
    unit = unit_for("h100", (format, format), c.dtype.name)
    sums = add_products(
        _widened(c[used]), left.at(np.s_[..., None]), right.at(np.s_[:, None]), unit
    )
    total[used] = _narrowed(sums)
    return total


def _widened(values: np.ndarray) -> np.ndarray:
    """Returns values in float64. On XLA's threads, a cast would read subnormals as zero."""
    single = np.ascontiguousarray(values, np.float32)
    magnitude = single.view(np.int32) & 0x7FFFFFFF
    tiny = np.where(single.view(np.int32) < 0, -magnitude, magnitude) * 2.0**-149
    return np.where(magnitude < 2**23, tiny, widen(single))


def _narrowed(values: np.ndarray) -> np.ndarray:
    """Returns values that fit as float32, with subnormals kept on those threads too."""
    single, is_tiny = values.astype(np.float32), np.abs(values) < 2.0**-126
    units = np.where(is_tiny, np.abs(values) * 2.0**149, 0).astype(np.int32)
    return (single.view(np.int32) | units).view(np.float32)


def _fill_below_zero(read: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a `read` that gives zeros at negative indices, as hardware does. NumPy's wrap."""

    def read_with_fill(memory: object, key: object, access: object, *args: Any, **kw: Any) -> Any:
        clipped, lost = jax_internals.clipped_at_zero(access)
        if not any(lost):
            return read(memory, key, access, *args, **kw)
        values, *rest = read(memory, key, clipped, *args, **kw)
        return (None if values is None else np.pad(values, [(n, 0) for n in lost]), *rest)

    return read_with_fill
