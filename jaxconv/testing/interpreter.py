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

        numpy = types.SimpleNamespace(**vars(np) | {"matmul": _matmul_in_order})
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


def _matmul_in_order(a: np.ndarray, b: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Returns `a @ b`, summing every element in one order as wgmma does, and BLAS may not."""
    total = np.zeros((len(a), b.shape[1]), dtype)
    with np.errstate(all="ignore"):
        for column, row in zip(a.T.astype(dtype), b.astype(dtype), strict=True):
            total += column[:, None] * row
    return total


def _fill_below_zero(read: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a `read` that gives zeros at negative indices, as hardware does. NumPy's wrap."""

    def read_with_fill(memory: object, key: object, access: object, *args: Any, **kw: Any) -> Any:
        clipped, lost = jax_internals.clipped_at_zero(access)
        if not any(lost):
            return read(memory, key, access, *args, **kw)
        values, *rest = read(memory, key, clipped, *args, **kw)
        return (None if values is None else np.pad(values, [(n, 0) for n in lost]), *rest)

    return read_with_fill
