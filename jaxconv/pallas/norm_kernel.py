"""The `rms_norm` kernels for Hopper. Each copies some rows in once, and their results out once.

Between those, it reads shared memory twice: for the sum of squares, and to scale.
"""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxconv.numerics import epilogue, norm
from jaxconv.pallas import fragments
from jaxconv.pallas.config import NormConfig
from jaxconv.pallas.fragments import Ref
from jaxconv.pallas.target import Interpreter
from jaxconv.spec.norm import RmsNormSpec


def _finished(x: jax.Array, scale: jax.Array, gamma: jax.Array, spec: RmsNormSpec) -> jax.Array:
    value = epilogue.activate(x * scale * gamma.astype(x.dtype), spec.activation)
    return value.astype(spec.out_dtype)


def _narrow(rows: Ref, results: Ref, gamma: Ref, spec: RmsNormSpec, interpreted: bool) -> None:
    """Four threads share each row, so its sum needs no barrier."""
    parts, count, width = rows.shape

    def load(part: Any) -> jax.Array:
        x = fragments.load_rows(rows.at[part], count, slice(0, width), interpreted)
        return x.astype(jnp.float32)

    squares = functools.reduce(operator.add, (x * x for x in map(load, range(parts))))
    scale = norm.inverse_root(squares.sum(1), spec.norm)

    @pl.loop(np.int32(0), np.int32(parts))
    def _(part: jax.Array) -> None:
        x = load(part)
        factors = fragments.for_each_row(gamma, part * width, x.shape)
        y = _finished(x, lax.broadcast_in_dim(scale, x.shape, (0,)), factors, spec)
        fragments.store_rows(results.at[part], y, interpreted)


def _wide(rows: Ref, results: Ref, gamma: Ref, spec: RmsNormSpec, _: bool) -> None:
    """The whole warpgroup shares one row at a time, so few rows need be in shared memory."""
    parts, count, width = rows.shape
    layout = plgpu.Layout.WG_STRIDED((width,), vec_size=width // 128)

    @pl.loop(np.int32(0), np.int32(count))
    def normalise_row(row: jax.Array) -> None:
        def load(vector: Ref) -> jax.Array:
            return plgpu.load(vector, layout=layout, optimized=False).astype(jnp.float32)

        values = [load(rows.at[part, row]) for part in range(parts)]
        squares = functools.reduce(operator.add, (x * x for x in values))
        scale = norm.inverse_root(squares.sum(), spec.norm)
        for part, x in enumerate(values):
            factors = load(gamma.at[pl.ds(part * width, width)])
            results[part, row] = _finished(x, scale, factors, spec)


def rms_norm(
    x: jax.Array,
    gamma: jax.Array,
    spec: RmsNormSpec,
    config: NormConfig,
    interpreter: Interpreter | None,
) -> jax.Array:
    """x is a matrix that the copy engine can address, and gamma fills whole parts."""

    def jaxconv_rms_norm(x: Ref, gamma: Ref, y: Ref, rows: Ref, results: Ref, ready: Ref) -> None:
        own = pl.ds(lax.axis_index("block") * config.rows, config.rows)
        # A part may overhang x, which Pallas allows only if its start is traced.
        zero = 0 * lax.axis_index("block")
        parts = [pl.ds(zero + part * config.width, config.width) for part in range(config.parts)]
        for part, channels in enumerate(parts):
            fragments.copy_in(x.at[own, channels], rows.at[part], ready)
        plgpu.barrier_wait(ready)
        (_wide if config.is_wide else _narrow)(rows, results, gamma, spec, interpreter is not None)
        for part, channels in enumerate(parts):
            fragments.copy_out(results.at[part], y.at[own, channels])
        plgpu.wait_smem_to_gmem(0)

    shape = (config.parts, config.rows, config.width)
    scratch = {
        "rows": fragments.plain_buffer(shape, x.dtype),
        "results": fragments.plain_buffer(shape, spec.out_dtype),
        "ready": plgpu.Barrier(num_arrivals=config.parts),
    }
    result = jax.ShapeDtypeStruct(x.shape, jnp.dtype(spec.out_dtype))
    blocks = pl.cdiv(len(x), config.rows)
    return fragments.launch(jaxconv_rms_norm, [x, gamma], [result], scratch, blocks, interpreter)[0]
