"""Argument checks whose errors name the argument, its value and how to fix it."""

import difflib
import math
import numbers
import operator
import re
from collections.abc import Collection
from typing import TypeGuard, cast

import jax

# Activations that JAX has no name for, and that resemble ones of ours.
_OTHER_NAMES = ("prelu", "rrelu", "crelu", "srelu", "reglu", "geglu", "qgelu")
# As in PyTorch, a sequence of one of these is for every axis.
_REPEATED = ("stride", "padding", "output_padding", "dilation")


def is_integer(value: object) -> TypeGuard[int]:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_finite(value: object) -> TypeGuard[float]:
    """Returns whether it is a real number that a float can hold."""
    try:
        return isinstance(value, numbers.Real) and math.isfinite(value)
    except OverflowError:
        return False


def integer(name: str, value: object, *, least: int) -> int:
    if not is_integer(value):
        raise TypeError(f"{name}={value!r} is not an integer; pass an int of at least {least}.")
    if value < least:
        raise ValueError(f"{name}={value!r} is too small; pass an int of at least {least}.")
    return int(value)


def optional_integer(name: str, value: object, *, least: int) -> int | None:
    return None if value is None else integer(name, value, least=least)


def boolean(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name}={value!r} is not a bool; pass True or False.")
    return value


def nearest(word: str, options: Collection[str], cutoff: float = 0.6) -> str | None:
    matches = difflib.get_close_matches(word.lower(), options, n=1, cutoff=cutoff)
    return matches[0] if matches else None


def _intended(word: str, options: Collection[str]) -> str | None:
    """Returns the option that `word` misspells, unless it is the right name of something else."""

    def letters(text: str) -> str:
        return re.sub(r"[\W_]", "", text.lower())

    spellings = {letters(option): option for option in options}
    guess = nearest(letters(word), spellings, cutoff=0.7)
    if guess is None or guess == letters(word):
        return spellings.get(guess or "")
    # Another number, a suffix, or a name that JAX knows, asks for another function or format.
    digits = (re.findall(r"\d", each) for each in (guess, word))
    is_known = hasattr(jax.nn, word.lower()) or hasattr(jax.numpy, word.lower())
    if is_known or word.lower() in _OTHER_NAMES or operator.ne(*digits):
        return None
    return spellings[guess] if abs(len(guess) - len(letters(word))) <= 2 else None


def choice[Name: str](name: str, value: object, options: Collection[Name]) -> Name:
    listed = ", ".join(map(repr, options))
    if not isinstance(value, str):
        raise TypeError(f"{name}={value!r} is not a name; pass one of {listed}.")
    if value not in options:
        guess = _intended(value, options)
        hint = f" (did you mean {guess!r}?)" if guess else ""
        raise ValueError(f"{name}={value!r} is unknown{hint}; pass one of {listed}.")
    return cast(Name, value)


def per_axis(name: str, value: object, rank: int, axes: str | None = None) -> tuple[object, ...]:
    """Returns one entry for each spatial axis, from a single value or a sequence of them."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, list | tuple):
        return (value,) * rank
    if len(value) == 1 and name in _REPEATED:
        return tuple(value) * rank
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
