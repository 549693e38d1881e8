"""A contraction with its epilogue, and the plain sums that its derivatives are made of."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv.numerics import epilogue, noise
from jaxconv.numerics.arithmetic import for_numerics
from jaxconv.spec import formats
from jaxconv.spec.contract import ContractSpec
from jaxconv.spec.geometry import INDEX_LIMIT
from jaxconv.spec.numerics import mode_of, uses_tensor_cores
from jaxconv.sums import fast, phases, sampling
from jaxconv.sums.loop import Loop
from jaxconv.sums.summer import KernelFor
from jaxconv.xla import storage
from jaxconv.xla.tiles import Box


def contract(
    spec: ContractSpec,
    platform: str,
    kernel: KernelFor = None,
    *,
    x: jax.Array | None = None,
    w: jax.Array | None = None,
    c: jax.Array | None = None,
    alpha: jax.Array | None = None,
    beta: jax.Array | None = None,
    key: jax.Array | None = None,
) -> jax.Array:
    """Returns alpha * sum(x * w) + beta * c. An alpha or beta of None means 1."""
    numerics, places, reserved = spec.numerics, None, 0
    if math.prod(spec.whole_shape) == 0:
        return jnp.zeros(spec.out_shape, numerics.out_dtype)
    if spec.every is not None and spec.sum.is_symbolic:  # The samples' places are not known yet.
        arrays = {"x": x, "w": w, "c": c, "alpha": alpha, "beta": beta, "key": key}
        whole = contract(spec.replace(every=None), platform, kernel, **arrays)
        return storage.rearranged(functools.partial(sampling.every_nth, every=spec.every), whole)
    if x is not None and w is not None and c is None and alpha is None:
        y = fast.library_dot(spec, x, w, platform)
        if y is not None:
            return y
    looped = spec
    if spec.every is not None:
        problem, places = sampling.sampled(spec.sum, spec.every)
        looped = spec.replace(sum=problem)
        # The sampled results, which XLA may widen to put them in order.
        reserved = 3 * places.size * formats.itemsize(spec.epilogue_dtype)
        flat = jnp.asarray((places.clip(0) * min(spec.every, INDEX_LIMIT)).astype(np.int32))

    def finish(total: jax.Array, box: Box) -> list[jax.Array]:
        if places is None:
            index = box.flat_index(spec.whole_shape)
            addend = None if c is None else box.of(c)
        else:
            index = box.of(flat)
            addend = None if c is None else _take(c, index)
        value = epilogue.scale_and_add(total, alpha, beta, addend, numerics)
        return [epilogue.store(value, numerics, None if key is None else noise.at(key, index))]

    loop = Loop.of(looped, platform, reserved, kernel=kernel)
    loop.plan().within(spec.workspace_limit)
    (y,) = loop.run(
        x, w, finish, None if alpha is None else for_numerics(numerics).comparable(alpha) == 0
    )
    if places is None:
        return y
    order = np.argsort(places, axis=None)[-spec.out_shape[0] :]
    return _take(y, jnp.asarray(order, np.int32))


def _take(array: jax.Array, index: jax.Array) -> jax.Array:
    return storage.read(lambda a, i: a.ravel().at[i].get(mode="promise_in_bounds"), array, index)


def _is_by_phase(spec: ContractSpec) -> bool:
    """Returns whether taps that miss may be left out. That could move a term to another block."""
    has_blocks_by_tap = bool(spec.sum.taps) and spec.numerics.order is None
    return has_blocks_by_tap or not uses_tensor_cores(spec.numerics)


def bilinear_loop(
    dtypes: tuple[str, str],
    produce: str,
    spec: ContractSpec,
    platform: str,
    reserved: int = 0,
    kernel: KernelFor = None,
) -> Loop:
    """Returns the loop that `bilinear` runs on operands of these types."""
    problem = spec.sum.producing(produce)
    if _is_by_phase(spec):
        problem = phases.by_phase(problem, keep_order=mode_of(spec.numerics).has_fixed_order)
    inner = spec.replace(sum=problem, x_dtype=dtypes[0], w_dtype=dtypes[1])
    return Loop.of(
        inner.with_numerics(out_dtype=spec.type_of(produce)[1]), platform, reserved, kernel=kernel
    )


def bilinear(
    a: jax.Array,
    b: jax.Array,
    produce: str,
    spec: ContractSpec,
    platform: str,
    reserved: int = 0,
    kernel: KernelFor = None,
) -> jax.Array:
    """Returns "y", or the cotangent of "x" or "w", from its `OPERANDS`."""
    loop = bilinear_loop((a.dtype.name, b.dtype.name), produce, spec, platform, reserved, kernel)
    problem = spec.sum.producing(produce)
    a, b = a.reshape(problem.shape(problem.x)), b.reshape(problem.shape(problem.w))
    if (y := fast.library_dot(loop.spec, a, b, platform)) is None:
        (y,) = loop.run(a, b, lambda total, _: [epilogue.store(total, loop.spec.numerics)])
    return phases.crop(y, problem) if _is_by_phase(spec) else y
