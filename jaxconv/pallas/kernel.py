"""The forward kernel for Hopper: a persistent grid, whose blocks take tiles in rotation."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxconv.pallas import finishing, fragments, hopper, pipeline, products
from jaxconv.pallas.fragments import Ref, unravel
from jaxconv.pallas.products import Tile
from jaxconv.pallas.tiling import Tiling
from jaxconv.spec.conv import Operands
from jaxconv.spec.target import Target


def conv(operands: Operands, tiling: Tiling, target: Target) -> list[jax.Array]:
    """Returns the convolution of arrays aligned for the copy engine. w is (taps, Cin, Cout)."""
    spec, config, interpreted = tiling.spec, tiling.config, target.interpreter is not None
    names = spec.operand_names
    # A job is a tile for each block of a cluster, all of the same channels.
    jobs = tiling.tiles // config.cluster
    clusters = min(jobs, target.multiprocessors // config.cluster)

    def jaxconv_conv(*refs: Ref, **scratch: Ref) -> None:
        inputs, first = Operands(**dict(zip(names, refs, strict=False))), lax.axis_index("block")
        turns = lax.div(jobs + clusters - 1 - first, np.int32(clusters))

        def locate(turn: jax.Array) -> Tile:
            turn = fragments.opaque(turn)
            place, channels = unravel(first + turn * clusters, (jobs, tiling.channel_tiles))
            if config.cluster > 1:
                place = place * config.cluster + lax.axis_index(fragments.CLUSTER)
            item, down, across, frame = unravel(place, tiling.pixel_grid)
            starts = (down * config.rows, across * config.columns, channels * config.out_channels)
            return Tile(tiling, interpreted, inputs, scratch, turn, item, frame, *starts)

        def produce() -> None:
            @pl.loop(np.int32(0), turns)
            def _(turn: jax.Array) -> None:
                pl.loop(np.int32(0), np.int32(tiling.windows))(locate(turn).fetch)

            windows, weights = products.rings(tiling, scratch)
            windows.drain(turns * tiling.windows)
            weights.drain(turns * tiling.steps)

        def consume(consumer: jax.Array) -> None:
            team = lax.rem(consumer, np.int32(config.teams))

            @pl.loop(np.int32(0), lax.div(turns + config.teams - 1 - team, np.int32(config.teams)))
            def _(index: jax.Array) -> None:
                tile = locate(index * config.teams + team)
                finishing.Share(locate, tile, consumer).compute(*refs[len(names) :])

            plgpu.wait_smem_to_gmem(0)

        pipeline.specialise(produce, consume)

    result = jax.ShapeDtypeStruct(spec.geometry.y_shape, jnp.dtype(spec.numerics.out_dtype))
    return fragments.launch(
        jaxconv_conv,
        [getattr(operands, name) for name in names],
        [result] * spec.results,
        products.scratch(tiling, interpreted) | finishing.scratch(tiling),
        clusters,
        target.interpreter,
        warpgroups=hopper.CONSUMERS + 1,
        cluster=config.cluster,
    )
