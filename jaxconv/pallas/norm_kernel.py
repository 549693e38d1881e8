"""The `rms_norm` kernels for Hopper, forward and backward.

Each copies some rows in once, and their results out once. Between those, it reads shared memory
once for each sum along a row, and once more for the results.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxconv.numerics import activations, norm
from jaxconv.pallas import fragments
from jaxconv.pallas.fragments import Ref
from jaxconv.pallas.norm_config import NormConfig
from jaxconv.spec.norm import NormCallSpec
from jaxconv.spec.target import Interpreter

type _Part = int | jax.Array  # The index of a range of channels.


@dataclasses.dataclass(frozen=True)
class _NarrowRows:
    """Works on all of a block's rows at once. Four threads share a row, with no barrier."""

    config: NormConfig
    interpreted: bool

    def load(self, buffer: Ref, part: _Part) -> jax.Array:
        return fragments.load_matrix(buffer.at[part], self.interpreted).astype(jnp.float32)

    def store(self, buffer: Ref, part: _Part, value: jax.Array) -> None:
        fragments.store_rows(buffer.at[part], value.astype(buffer.dtype), self.interpreted)

    def gamma(self, gamma: Ref, part: _Part) -> jax.Array:
        shape = (self.config.rows, self.config.width)
        return fragments.for_each_row(gamma, part * shape[1], shape).astype(jnp.float32)

    def sum(self, parts: Iterable[jax.Array]) -> jax.Array:
        return functools.reduce(operator.add, parts).sum(1)

    def spread(self, value: jax.Array) -> jax.Array:
        return lax.broadcast_in_dim(value, (self.config.rows, self.config.width), (0,))

    def add_up(self, totals: Ref, part: _Part, value: jax.Array) -> None:
        """Sums over the block's rows."""
        fragments.store(totals.at[part], value.sum(0), self.interpreted)


@dataclasses.dataclass(frozen=True)
class _WideRow:
    """Works on one row with the whole warpgroup, so that shared memory need hold only a few."""

    config: NormConfig
    row: jax.Array

    def _read(self, vector: Ref) -> jax.Array:
        layout = plgpu.Layout.WG_STRIDED(vector.shape, vec_size=self.config.width // 128)
        return plgpu.load(vector, layout=layout, optimized=False).astype(jnp.float32)

    def load(self, buffer: Ref, part: _Part) -> jax.Array:
        return self._read(buffer.at[part, self.row])

    def store(self, buffer: Ref, part: _Part, value: jax.Array) -> None:
        buffer[part, self.row] = value.astype(buffer.dtype)

    def gamma(self, gamma: Ref, part: _Part) -> jax.Array:
        return self._read(gamma.at[pl.ds(part * self.config.width, self.config.width)])

    def sum(self, parts: Iterable[jax.Array]) -> jax.Array:
        return functools.reduce(operator.add, parts).sum()

    def spread(self, value: jax.Array) -> jax.Array:
        return value

    def add_up(self, totals: Ref, part: _Part, value: jax.Array) -> None:
        @pl.when(self.row == 0)
        def _() -> None:
            totals[part] = value

        @pl.when(self.row > 0)
        def _() -> None:
            totals[part] = self._read(totals.at[part]) + value


type _Rows = _NarrowRows | _WideRow


def _squares(rows: _Rows, x: Ref, factor: float = 1.0) -> jax.Array:
    parts = (rows.load(x, part) * factor for part in range(rows.config.parts))
    return rows.sum(each * each for each in parts)


def _scale(rows: _Rows, spec: NormCallSpec, x: Ref, squares: jax.Array) -> jax.Array:
    shrunk = None if spec.x_dtype == "float16" else _squares(rows, x, norm.SHRINK["float32"])
    return norm.inverse_root(squares, spec.norm, shrunk)


def _forward(rows: _Rows, spec: NormCallSpec, gamma: Ref, x: Ref, y: Ref) -> None:
    scale = _scale(rows, spec, x, _squares(rows, x))

    @pl.loop(np.int32(0), np.int32(rows.config.parts))
    def _(part: jax.Array) -> None:
        value = rows.load(x, part) * rows.spread(scale) * rows.gamma(gamma, part)
        rows.store(y, part, activations.activate(value, spec.activation))


def _backward(rows: _Rows, spec: NormCallSpec, gamma: Ref, x: Ref, dy: Ref, dgamma: Ref) -> None:
    """Overwrites x with its cotangent."""
    squares, share = _squares(rows, x), 1 / spec.norm.channels
    scale = _scale(rows, spec, x, squares)

    def terms(part: _Part) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns x over its root mean square, gamma, and the cotangent of their product."""
        unit, factor = rows.load(x, part) * rows.spread(scale), rows.gamma(gamma, part)
        inner = activations.backward(rows.load(dy, part), unit * factor, spec.activation)
        return unit, factor, inner

    along = rows.sum(functools.reduce(operator.mul, terms(p)) for p in range(rows.config.parts))
    if spec.norm.clamp:
        along = jnp.where(squares * share < spec.norm.floor, 0, along)

    @pl.loop(np.int32(0), np.int32(rows.config.parts))
    def _(part: jax.Array) -> None:
        unit, factor, inner = terms(part)
        # With no eps, the zeros that fill out the last block have a `unit` of NaN.
        rows.add_up(dgamma, part, jnp.where(rows.load(dy, part) == 0, 0, inner * unit))
        rows.store(
            x, part, (inner * factor - unit * rows.spread(along * share)) * rows.spread(scale)
        )


def _on_own_rows(
    compute: Callable[[_Rows], None],
    copies_in: Sequence[tuple[Ref, Ref]],
    copy_out: tuple[Ref, Ref],
    ready: Ref,
    config: NormConfig,
    interpreted: bool,
) -> None:
    """Copies this block's rows in, computes, and copies out. Each copy is (matrix, buffer)."""
    own = pl.ds(lax.axis_index("block") * config.rows, config.rows)
    # A part may overhang x, which Pallas allows only if its start is traced.
    zero = 0 * lax.axis_index("block")
    parts = [pl.ds(zero + part * config.width, config.width) for part in range(config.parts)]
    for matrix, buffer in copies_in:
        for part, channels in enumerate(parts):
            fragments.copy_in(matrix.at[own, channels], buffer.at[part], ready)
    plgpu.barrier_wait(ready)
    if config.is_wide:
        pl.loop(np.int32(0), np.int32(config.rows))(lambda row: compute(_WideRow(config, row)))
    else:
        compute(_NarrowRows(config, interpreted))
    for part, channels in enumerate(parts):
        fragments.copy_out(copy_out[1].at[part], copy_out[0].at[own, channels])
    plgpu.wait_smem_to_gmem(0)


def _buffer(config: NormConfig, dtype: jax.typing.DTypeLike) -> object:
    make = fragments.plain_buffer if config.is_wide else fragments.swizzled_buffer
    return make((config.parts, config.rows, config.width), dtype)


def rms_norm(
    x: jax.Array,
    gamma: jax.Array,
    spec: NormCallSpec,
    config: NormConfig,
    interpreter: Interpreter | None,
) -> jax.Array:
    """Returns the norm of x's rows. x must be aligned for TMA, and gamma padded to whole parts."""

    def jaxconv_rms_norm(x: Ref, gamma: Ref, y: Ref, xs: Ref, ys: Ref, ready: Ref) -> None:
        compute = functools.partial(_forward, spec=spec, gamma=gamma, x=xs, y=ys)
        _on_own_rows(compute, [(x, xs)], (y, ys), ready, config, interpreter is not None)

    scratch = {
        "xs": _buffer(config, x.dtype),
        "ys": _buffer(config, spec.out_dtype),
        "ready": plgpu.Barrier(num_arrivals=config.parts),
    }
    result = jax.ShapeDtypeStruct(x.shape, jnp.dtype(spec.out_dtype))
    blocks = pl.cdiv(len(x), config.rows)
    return fragments.launch(jaxconv_rms_norm, [x, gamma], [result], scratch, blocks, interpreter)[0]


def rms_norm_backward(
    x: jax.Array,
    gamma: jax.Array,
    dy: jax.Array,
    spec: NormCallSpec,
    config: NormConfig,
    interpreter: Interpreter | None,
) -> list[jax.Array]:
    """Returns the gradient of x, and each block's part of gamma's as (blocks, parts, width)."""

    def jaxconv_rms_norm_backward(*refs: Ref, xs: Ref, dys: Ref, ready: Ref) -> None:
        x, gamma, dy, dx, dgamma = refs
        own = dgamma.at[lax.axis_index("block")]
        compute = functools.partial(_backward, spec=spec, gamma=gamma, x=xs, dy=dys, dgamma=own)
        _on_own_rows(compute, [(x, xs), (dy, dys)], (dx, xs), ready, config, bool(interpreter))

    scratch = {
        "xs": _buffer(config, x.dtype),
        "dys": _buffer(config, dy.dtype),
        "ready": plgpu.Barrier(num_arrivals=2 * config.parts),
    }
    blocks = pl.cdiv(len(x), config.rows)
    results = [
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        jax.ShapeDtypeStruct((blocks, config.parts, config.width), jnp.float32),
    ]
    body = jaxconv_rms_norm_backward
    return fragments.launch(body, [x, gamma, dy], results, scratch, blocks, interpreter)
