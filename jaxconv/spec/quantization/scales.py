"""The shapes of scales and zero points."""

from collections.abc import Sequence

from jaxconv.spec import checks, symbolic
from jaxconv.spec.quantization.recipes import Recipe


def scaled_axes(axis: object, recipe: Recipe, ndim: int) -> tuple[int, ...]:
    """Returns the axes that `quantize`'s blocks run along, or else that have a scale per index."""
    if axis is None:
        axis = -1 if (recipe.block_size or recipe.per_channel) and ndim else ()
    axes = axis if isinstance(axis, list | tuple) else (axis,)
    if not all(checks.is_integer(each) and -ndim <= each < ndim for each in axes):
        raise ValueError(f"axis={axis!r}, but x has {ndim} axes; pass one or more of them.")
    return tuple(sorted({int(each) % ndim for each in axes}))


def scale_shape(shape: Sequence[int], axes: Sequence[int], block: int | None) -> tuple[int, ...]:
    """Returns the shape of the scales of an array, given its `scaled_axes`."""
    if block is None:
        return tuple(size if axis in axes else 1 for axis, size in enumerate(shape))
    return tuple(symbolic.ceil_div(n, block) if a in axes else n for a, n in enumerate(shape))


def with_rank(shape: Sequence[int], ndim: int) -> tuple[int, ...]:
    return (*[1] * (ndim - len(shape)), *shape)


def block_size_of(
    name: str, own: Sequence[int], values: Sequence[int], block_size: int | None
) -> int | None:
    """Checks the shape of a scale or zero point. Returns the size of its blocks, if it has any."""
    pairs = list(zip(with_rank(own, len(values)), values, strict=False))
    blocked = [(count, size) for count, size in pairs if count not in (1, size)]
    if block_size is None and blocked and len(own) == len(values):
        count, size = blocked[0]
        block_size = size // count if count and size % count == 0 else None
    fits = (block_size and count == symbolic.ceil_div(size, block_size) for count, size in blocked)
    if len(own) > len(values) or not all(fits):
        raise ValueError(
            f"{name} has shape {tuple(own)}, and the values have {tuple(values)}; give it their "
            "number of axes, each of size 1, of their size, or of their number of blocks. Pass "
            "block_size if the last block is short."
        )
    return block_size
