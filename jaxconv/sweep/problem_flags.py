"""The flags with which `verify` and `generate` state a problem: the keys of a config."""

import contextlib
import dataclasses
import tomllib
from collections.abc import Collection
from typing import Any

from absl import flags

from jaxconv.spec import checks
from jaxconv.spec.numerics import Numerics
from jaxconv.sweep import config
from jaxconv.sweep.case import Case
from jaxconv.sweep.config import ConfigError
from jaxconv.sweep.contraction_case import ContractionCase
from jaxconv.sweep.conv_case import ConvCase

_FOR_SWEEPS = (
    *("name", "implementations", "patterns", "checks", "flop_share", "samples", "interpret"),
    *("packed", "workspace_limit", "norm"),
)
_TYPES = {
    field.name: field.type
    for kind in (ConvCase, ContractionCase, Numerics)
    for field in dataclasses.fields(kind)
    if field.name not in _FOR_SWEEPS
}


def define(values: flags.FlagValues) -> list[str]:
    """Adds a flag for each key whose name the command has not taken, and returns those keys."""
    flags.DEFINE_string(
        "case", None, "Which case of PROBLEM, by name or number.", flag_values=values
    )
    keys = [key for key in _TYPES if key not in values]
    for key in keys:
        definer: Any = flags.DEFINE_bool if _TYPES[key] is bool else flags.DEFINE_string
        definer(key, None, "As in a config.", flag_values=values)
    return keys


def _value(text: str) -> Any:
    """TOML, in which a list needs no brackets and a word no quotes."""
    with contextlib.suppress(RecursionError, ValueError):
        return tomllib.loads(f"value = {text}")["value"]
    with contextlib.suppress(RecursionError, ValueError):
        return tomllib.loads(f"value = [{text}]")["value"]
    return [_value(each.strip()) for each in text.split(",")] if "," in text else text


def given(options: flags.FlagValues, keys: Collection[str]) -> dict[str, Any]:
    present: dict[str, Any] = {key: options[key].value for key in keys if options[key].present}
    return {
        key: text if _TYPES[key] in (bool, str, str | None) else _value(text)
        for key, text in present.items()
    }


def chosen_cases(problem: str, choice: str | None) -> list[Case]:
    cases = config.load(problem)
    names = [case.name for case in cases]
    if choice in names:
        return [cases[names.index(choice)]]
    if choice and choice in map(str, range(1, len(cases) + 1)):
        return [cases[int(choice) - 1]]
    if choice is not None:
        raise ConfigError(
            f"--case={choice!r} is not in {problem}; pass a number from 1 to {len(cases)}, or a "
            f"name such as {checks.nearest(choice, names, cutoff=0)!r}."
        )
    return cases


def build(base: Case | None, fields: dict[str, Any]) -> Case:
    """The forward pass of `base`, with these keys and fields of its numerics changed."""
    if base is not None and base.checks == ("gradients",):
        raise ConfigError(
            f"{base.name!r} is a backward pass, and only forward outputs are read or written here; "
            "check gradients with `jaxconv sweep`."
        )
    if base is not None and not base.can_be_verified:
        raise ConfigError(
            f"{base.name!r} is not a contraction or a [[case]] without a norm, and only those are "
            "read or written here; check your kernel with `jaxconv sweep --implementations`."
        )
    fields = dict(fields)
    kind = type(base) if base else ContractionCase if "subscripts" in fields else ConvCase
    roundings = {key: fields.pop(key) for key in vars(Numerics()) if key in fields}
    fields = (dataclasses.asdict(base) if base else {"name": "problem"}) | fields
    numerics = fields.get("numerics", {})
    table = numerics if isinstance(numerics, dict) else {"preset": numerics}
    fields |= {"numerics": table | roundings, "checks": ["forward"], "patterns": ["normal"]}
    if foreign := fields.keys() - {field.name for field in dataclasses.fields(kind)}:
        what = "a convolution" if kind is ConvCase else "a contraction"
        raise ConfigError(f"--{min(foreign)} does not apply to {what}; leave it out.")
    if missing := [f"--{key}" for key in config.required_keys(kind) if key not in fields]:
        raise ConfigError(f"the problem is not stated; pass a PROBLEM, or {', '.join(missing)}.")
    with config.located("the problem"):
        return kind(**fields)
