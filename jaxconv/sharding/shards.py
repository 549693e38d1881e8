"""What one device does for each primitive: it fetches halos, and passes them to `run`."""

import dataclasses
import functools
from collections.abc import Callable

import jax
from jax import lax

from jaxconv.numerics import epilogue, noise
from jaxconv.sharding import halos, rows, signature
from jaxconv.sharding.signature import Labels
from jaxconv.sharding.split import Arrays, Split
from jaxconv.spec.contract import ContractSpec
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.geometry import Axis
from jaxconv.spec.norm import NormCallSpec
from jaxconv.spec.summation import OPERANDS, Across


def _split_axes(spec: ConvSpec, split: Split) -> list[tuple[int, int, str]]:
    """Returns the number, array axis and label of each spatial axis that is split."""
    stored = spec.layout.data_axes(spec.geometry.rank + 2)[1:-1]
    every = ((i, place, signature.spatial(i)) for i, place in enumerate(stored))
    return [each for each in every if split.count(each[2]) > 1]


def _local(spec: ConvSpec, split: Split, axes: dict[int, Axis]) -> ConvSpec:
    whole, parts = spec.geometry, split.count("group")
    geometry = whole.replace(
        batch=split.size("item", whole.batch),
        axes=tuple(axes.get(i, axis) for i, axis in enumerate(whole.axes)),
        in_channels=split.size("in", whole.in_channels) // parts,
        out_channels=split.size("out", whole.out_channels) // parts,
        groups=whole.groups // parts,
    )
    return spec.replace(geometry=geometry)


def _with_halos(array: jax.Array, spec: ConvSpec, split: Split) -> tuple[jax.Array, ConvSpec]:
    """Returns the padded input that this device's outputs read, and the spec that gives them."""
    axes = {}
    for i, place, label in _split_axes(spec, split):
        axes[i], table = rows.windows(spec.geometry.axes[i], split.count(label))
        array = halos.fetch(array, place, table, split, label)
    return array, _local(spec, split, axes)


@dataclasses.dataclass(frozen=True)
class _TransposedShard:
    """A shard of an input gradient, or of a transposed convolution, on shortened axes."""

    spec: ConvSpec
    split: Split

    @functools.cached_property
    def axes(self) -> list[tuple[int, int, str, rows.Shortened]]:
        return [
            (i, place, label, rows.shortened(self.spec.geometry.axes[i], self.split.count(label)))
            for i, place, label in _split_axes(self.spec, self.split)
        ]

    @property
    def local(self) -> ConvSpec:
        return _local(self.spec, self.split, {i: short.axis for i, *_, short in self.axes})

    def fetch(self, array: jax.Array) -> jax.Array:
        for _, place, label, short in self.axes:
            array = halos.fetch(array, place, short.outputs, self.split, label)
        return array

    def embed(self, residual: jax.Array) -> jax.Array:
        for _, place, label, short in self.axes:
            if place not in self.spec.residual_broadcasts:
                size = short.axis.size
                residual = halos.shifted(residual, place, -short.starts, size, self.split, label)
        return residual

    def own_rows(self, array: jax.Array) -> jax.Array:
        for i, place, label, short in self.axes:
            size = self.split.size(label, self.spec.geometry.axes[i].size)
            array = halos.shifted(array, place, short.starts, size, self.split, label)
        return array


def _stochastic(
    value: jax.Array, key: jax.Array, labels: Labels, spec: ConvSpec | ContractSpec, split: Split
) -> jax.Array:
    """Rounds and stores a shard, with the noise of each element's index in the whole result."""
    starts = [split.index(label) * size for label, size in zip(labels, value.shape, strict=True)]
    index = noise.flat_index(spec.out_shape, starts, value.shape)
    return epilogue.straight_through_store(value, noise.at(key, index), spec.numerics)


def conv(run: Callable[..., Arrays], arrays: Arrays, split: Split, *, spec: ConvSpec) -> Arrays:
    """Returns this device's shard of a convolution. It is differentiable if `run` is."""
    named, wide = dict(zip(spec.operand_names, arrays, strict=True)), spec
    if (key := named.pop("key", None)) is not None:
        wide = spec.replace(numerics=spec.numerics.unrounded(spec.epilogue_dtype))
    if spec.is_transposed:
        shard = _TransposedShard(wide, split)
        named |= {name: shard.fetch(named[name]) for name in ("x", "history") if name in named}
        if "residual" in named:
            named["residual"] = shard.embed(named["residual"])
        results: Arrays = list(map(shard.own_rows, run(*named.values(), spec=shard.local)))
    else:
        if "history" in named:
            named["history"], _ = _with_halos(named["history"], wide, split)
        named["x"], local = _with_halos(named["x"], wide, split)
        results = run(*named.values(), spec=local)
    labels = signature.of_conv(spec).results[0]
    return results if key is None else [_stochastic(y, key, labels, spec, split) for y in results]


def _local_sum(spec: ContractSpec, split: Split) -> ContractSpec:
    loops = tuple((label, split.size(label, size)) for label, size in spec.sum.loops)
    return spec.replace(sum=dataclasses.replace(spec.sum, loops=loops))


def contraction(
    run: Callable[..., Arrays],
    arrays: Arrays,
    split: Split,
    *,
    names: tuple[str, ...],
    spec: ContractSpec,
) -> Arrays:
    named = dict(zip(names, arrays, strict=True))
    across = split.across({label: spec.sum.sizes[label] for label in spec.sum.summed})
    local = _local_sum(spec, split).replace(across=across)
    if "key" not in named or not split.axes:
        return run(*arrays, names=names, spec=local)
    key, labels = named.pop("key"), signature.of_contraction(names, spec).results[0]
    local = local.replace(numerics=spec.numerics.unrounded(spec.epilogue_dtype))
    (value,) = run(*named.values(), names=tuple(named), spec=local)
    return [_stochastic(value, key, labels, spec, split)]


def bilinear(
    run: Callable[..., Arrays],
    arrays: Arrays,
    split: Split,
    *,
    produce: str,
    spec: ConvSpec | ContractSpec,
    across: Across,
) -> Arrays:
    found = signature.of_bilinear(produce, spec)
    named: dict[str, jax.Array] = {}
    sizes: dict[str | None, int] = {}
    for name, array, labels in zip(OPERANDS[produce], arrays, found.operands, strict=True):
        whole = spec.type_of(name)[0]
        named[name] = split.without_filler(array, labels, whole)
        sizes |= dict(zip(labels, whole, strict=True))  # y comes after x, and its sizes count.
    across += split.across({a: size for a, size in sizes.items() if a and a in found.summed})

    def run_on(local: ConvSpec | ContractSpec) -> Arrays:
        return run(*named.values(), produce=produce, spec=local, across=across)

    if isinstance(spec, ContractSpec):
        return run_on(_local_sum(spec, split))
    if produce == "x":
        shard = _TransposedShard(spec, split)
        named["y"] = shard.fetch(named["y"])
        return list(map(shard.own_rows, run_on(shard.local)))
    named["x"], local = _with_halos(named["x"], spec, split)
    for i, _, label in () if spec.has_padding else _split_axes(spec, split):
        if (axis := spec.geometry.axes[i]).mode == "zeros":
            distance = local.geometry.axes[i].out * axis.stride
            across += Across(trimmed=((f"element {i}", split.axes[label], distance, axis),))
    return run_on(local)


def norm(
    run: Callable[..., Arrays],
    arrays: Arrays,
    split: Split,
    *,
    spec: NormCallSpec,
    backward: bool = False,
) -> Arrays:
    """Returns a shard of `rms_norm`, or with `backward` maps (x, gamma, dy) to (dx, dgamma)."""
    (labels,) = signature.of_norm(spec, "x", "").operands
    local = dataclasses.replace(spec, out_shape=split.shape(labels, spec.out_shape))
    if not backward or not split.axes:
        return run(*arrays, spec=local)
    x, gamma, dy = arrays
    wide = spec.epilogue_dtype
    local = dataclasses.replace(local, norm=dataclasses.replace(spec.norm, gamma_dtype=wide))
    # With eps=0 a row of zeros would divide by zero, so filler rows are ones with no cotangent.
    is_real = split.without_filler(lax.full_like(x, True, bool), labels, spec.out_shape)
    x, dy = (lax.select(is_real, a, lax.full_like(a, other)) for a, other in ((x, 1), (dy, 0)))
    dx, dgamma = run(x, gamma.astype(wide), dy, spec=local)
    return [dx, lax.psum(dgamma, sum(split.axes.values(), ())).astype(gamma.dtype)]
