"""Spatial axes that a caller's own `shard_map` has split, and that `axis_names` names."""

from collections.abc import Mapping

import jax

from jaxconv.sharding import signature
from jaxconv.sharding.split import MeshAxes, Split
from jaxconv.spec import checks
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.conv_arguments import spatial_rank
from jaxconv.spec.layout import Layout

type _Shaped = jax.Array | jax.ShapeDtypeStruct


def parse(axis_names: object, x: _Shaped, layout: Layout) -> tuple[MeshAxes, ...]:
    """Returns the mesh axes that split each spatial axis, or raises on a bad `axis_names`."""
    rank, manual = spatial_rank("x", x, layout), jax.sharding.get_abstract_mesh().manual_axes
    if rank == 1 and isinstance(axis_names, str):
        axis_names = [axis_names]
    if not isinstance(axis_names, list | tuple):
        raise TypeError(
            f"axis_names={axis_names!r} does not say which axis is split; pass a list with a mesh "
            f"axis or None for each of the {rank} spatial axes."
        )
    parsed = tuple(
        () if entry is None else tuple(entry) if isinstance(entry, list | tuple) else (entry,)
        for entry in checks.per_axis("axis_names", axis_names, rank)
    )
    every = sum(parsed, ())
    for name in every:
        if name not in manual:
            raise ValueError(
                f"axis_names={axis_names!r} has {name!r}, and the axes of an enclosing shard_map "
                f"are {list(manual)}; pass one of them. Outside shard_map, leave axis_names out."
            )
        if every.count(name) > 1:
            raise ValueError(f"axis_names={axis_names!r} has {name!r} twice; pass it once.")
    return parsed


def split_of(axis_names: tuple[MeshAxes, ...]) -> Split:
    axes = {signature.spatial(i): names for i, names in enumerate(axis_names) if names}
    return Split(axes, jax.sharding.get_abstract_mesh().shape)


def whole_shapes(
    shards: Mapping[str, _Shaped], axis_names: tuple[MeshAxes, ...], layout: Layout
) -> dict[str, _Shaped]:
    """Returns the arrays' shapes before their spatial axes were split."""
    split = split_of(axis_names)
    counts = layout.stored(
        [1, *(split.count(signature.spatial(i)) for i in range(len(axis_names))), 1]
    )
    return {
        name: jax.ShapeDtypeStruct(
            [
                size if name == "residual" and size == 1 else size * count  # That broadcasts.
                for size, count in zip(each.shape, counts, strict=True)
            ],
            each.dtype,
        )
        if name in ("x", "residual", "history") and each.ndim == len(counts)
        else each
        for name, each in shards.items()
    }


def check(spec: ConvSpec, is_stream: bool) -> None:
    if is_stream and spec.axis_names[0]:
        raise ValueError(
            f"axis_names splits the axis that the stream runs along over {spec.axis_names[0]}; "
            "pass None for it, or call conv with padding='causal' on the whole clip."
        )
    split_of(spec.axis_names).check_even(signature.of_conv(spec).results[0], spec.out_shape)
