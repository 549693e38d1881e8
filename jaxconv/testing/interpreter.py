"""Running the Hopper kernels on a CPU. Every import from `jax._src` is in this file."""

import contextlib
import dataclasses
import functools
import threading
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback

from jaxconv.dispatch.target import current_interpreter
from jaxconv.spec.target import Interpreter
from jaxconv.testing import stepping


@contextlib.contextmanager
def interpret_pallas() -> Iterator[None]:
    """Runs `implementation="pallas"` in Pallas's GPU interpreter, which needs no GPU.

    It takes a few milliseconds for each step of each tile, so keep shapes small. A data race
    in a kernel is an error.
    """
    with current_interpreter(_interpreter()):
        try:
            yield
            jax.effects_barrier()
        except jax.errors.JaxRuntimeError:
            _forget_failed_kernel()
            raise


@functools.cache
def _interpreter() -> Interpreter:
    from jax._src import effects
    from jax._src.pallas.mosaic_gpu.interpret import params
    from jax.experimental.pallas import mosaic_gpu as plgpu

    _fill_below_zero()
    _step_warpgroups()
    _take_turns()
    _multiply_in_order()
    kernel_effects = frozenset(params.get_interpret_effects())
    for effect in kernel_effects:  # Or `jax.checkpoint` would refuse an interpreted kernel.
        effects.remat_allowed_effects.add_type(type(effect))
    return Interpreter(
        plgpu.InterpretGPUParams(detect_races=True),
        kernel_effects,
        lambda: io_callback(_raise_on_race, None, ordered=True),
    )


def _raise_on_race() -> None:
    """Before JAX 0.12, the interpreter only prints races."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    if gpu_callbacks.get_races().races_found:
        raise RuntimeError(
            "The interpreted kernel has a data race; the accesses are printed above."
        )


def _forget_failed_kernel() -> None:
    """Otherwise every later interpreted kernel would fail with the same error."""
    from jax._src import dispatch
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    gpu_callbacks.reset_gpu_interpret_mode_state()
    dispatch.runtime_tokens.clear()


def _step_warpgroups() -> None:
    """Runs the warpgroups of a block through `stepping`, which says why."""
    from jax._src.pallas.mosaic.interpret import thread_map

    def run(jaxpr: Any, consts: Any, *arguments: Any) -> None:
        with jax.default_device(jax.devices("cpu")[0]):
            stepping.evaluate(jaxpr, *arguments, consts=consts)

    thread_map._run_jaxpr = run  # type: ignore[assignment]


def _take_turns() -> None:
    """Lets one device at a time run its kernel.

    The interpreter resets the state of every device whenever one starts a block.
    """
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
    from jax._src.pallas.mosaic_gpu.interpret.shared_memory import GPUSharedMemory

    start, fail = gpu_callbacks._initialize_shared_memory, GPUSharedMemory.set_failed
    finish = GPUSharedMemory.assert_no_barriers_allocated

    def turn(memory: Any) -> threading.Semaphore:
        return vars(memory).setdefault("turn", threading.Semaphore())

    def start_and_wait(**arguments: Any) -> Any:
        token = start(**arguments)
        turn(gpu_callbacks._get_shared_memory()).acquire()
        return token

    def finish_and_pass(memory: Any) -> None:
        finish(memory)
        turn(memory).release()

    def wake_and_fail(memory: Any, *args: Any, **kwargs: Any) -> None:
        turn(memory).release(memory.num_devices)
        fail(memory, *args, **kwargs)

    gpu_callbacks._initialize_shared_memory = start_and_wait
    GPUSharedMemory.assert_no_barriers_allocated = finish_and_pass  # type: ignore[method-assign, assignment]
    GPUSharedMemory.set_failed = wake_and_fail  # type: ignore[method-assign, assignment]


def _multiply_in_order() -> None:
    """Gives each element of a wgmma the same order of terms, as hardware does.

    The interpreter calls BLAS, whose order on some CPUs depends on where the element lies.
    """
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    def matmul(a: np.ndarray, b: np.ndarray, dtype: Any) -> np.ndarray:
        total = np.zeros((len(a), b.shape[1]), dtype)
        with np.errstate(all="ignore"):
            for column, row in zip(a.T.astype(dtype), b.astype(dtype), strict=True):
                total += column[:, None] * row
        return total

    vars(gpu_callbacks)["np"] = types.SimpleNamespace(**vars(np) | {"matmul": matmul})


def _fill_below_zero() -> None:
    """Makes a copy that starts before an array read zeros there, as hardware does.

    The interpreter hands the negative start to NumPy, which counts it from the end. The patch is
    never undone, because compiled functions can outlive the context that traced them.
    """
    from jax._src.pallas.mosaic_gpu.interpret.shared_memory import GPUSharedMemory

    read = GPUSharedMemory.get_buffer_content

    @functools.wraps(read)
    def read_with_fill(memory: Any, key: Any, access: Any, *args: Any, **kwargs: Any) -> Any:
        inside, fill = [], []
        for index in access.range:
            if isinstance(index, slice):
                start, stop = max(index.start, 0), max(index.stop, 0)
                fill.append(((index.stop - index.start) - (stop - start), 0))
                index = slice(start, stop, index.step)
            inside.append(index)
        if not any(before for before, _ in fill):
            return read(memory, key, access, *args, **kwargs)
        clipped = dataclasses.replace(access, range=tuple(inside))
        values, *rest = read(memory, key, clipped, *args, **kwargs)
        return (None if values is None else np.pad(values, fill), *rest)

    GPUSharedMemory.get_buffer_content = read_with_fill  # type: ignore[method-assign, assignment]
