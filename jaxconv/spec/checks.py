"""Argument checks whose errors name the argument, its value and the mend."""

import difflib
import numbers
from collections.abc import Collection
from typing import Any


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def integer(name: str, value: Any, *, least: int) -> int:
    if not is_integer(value):
        raise TypeError(f"{name}={value!r} is not an integer; pass an int of at least {least}.")
    if value < least:
        raise ValueError(f"{name}={value!r} is too small; pass an int of at least {least}.")
    return int(value)


def boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name}={value!r} is not a bool; pass True or False.")
    return value


def nearest(word: str, options: Collection[str], cutoff: float = 0.6) -> str | None:
    matches = difflib.get_close_matches(word.lower(), options, n=1, cutoff=cutoff)
    return matches[0] if matches else None


def choice(name: str, value: Any, options: Collection[str]) -> str:
    listed = ", ".join(map(repr, options))
    if not isinstance(value, str):
        raise TypeError(f"{name}={value!r} is not a name; pass one of {listed}.")
    if value not in options:
        guess = nearest(value, options)
        hint = f" (did you mean {guess!r}?)" if guess else ""
        raise ValueError(f"{name}={value!r} is unknown{hint}; pass one of {listed}.")
    return value


def per_axis(name: str, value: Any, rank: int, axes: str | None = None) -> tuple[Any, ...]:
    """Repeats a single value, or checks that a sequence has an entry for each spatial axis."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, list | tuple):
        return (value,) * rank
    if len(value) != rank:
        count = f"there are {rank} {axes}" if axes else f"the input is {rank}-D"
        raise ValueError(
            f"{name}={value!r} has {len(value)} entries, but {count}; pass one value for all "
            f"{axes or 'spatial axes'}, or one entry for each."
        )
    return tuple(value)


def known_keys(table: Collection[str], valid: Collection[str]) -> None:
    for key in table:
        if key not in valid:
            raise ValueError(
                f"unknown key {key!r}; the nearest valid key is {nearest(key, valid, cutoff=0)!r}."
            )
