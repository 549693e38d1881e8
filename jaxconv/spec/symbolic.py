"""Arithmetic and comparisons for sizes that may be symbolic, as they are under `jax.export`."""

from jax.core import max_dim, min_dim
from jax.errors import InconclusiveDimensionOperation
from jax.export import is_symbolic_dim


def larger(size: int, other: int) -> int:
    return max_dim(size, other) if is_any(size, other) else max(size, other)


def smaller(size: int, other: int) -> int:
    return min_dim(size, other) if is_any(size, other) else min(size, other)


def is_any(*sizes: int) -> bool:
    return any(map(is_symbolic_dim, sizes))


def ceil_div(size: int, divisor: int) -> int:
    """Returns the quotient rounded up, written as `lax` writes it, so that equal sizes match."""
    return (size - 1) // divisor + 1


def surely_at_least(size: int, other: int) -> bool:
    """Returns whether `size >= other` for every value of their variables."""
    try:
        return size >= other
    except InconclusiveDimensionOperation:
        return False


def surely_above(size: int, other: int) -> bool:
    return surely_at_least(size, other + 1)


def may_be_positive(*sizes: int) -> bool:
    """Returns whether any of them is above zero for some value of its variables."""
    return not all(surely_at_least(0, size) for size in sizes)


def check_no_limit(workspace_limit: int | None, *sizes: int) -> None:
    if workspace_limit is not None and is_any(*sizes):
        raise ValueError(
            f"workspace_limit={workspace_limit} cannot be kept for the symbolic sizes in {sizes}; "
            "leave it out, or export for fixed sizes."
        )
