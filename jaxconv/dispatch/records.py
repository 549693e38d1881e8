"""Tuning records: what `jaxconv tune` found on a GPU, and what a call takes from them."""

import dataclasses
import functools
import math
import os
import pathlib
import re
import warnings
from typing import Any

import jax

from jaxconv import store
from jaxconv.pallas.tiling import TileConfig
from jaxconv.spec import formats
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.norm import NormCallSpec

# Raise it whenever a kernel changes so that what was measured no longer holds.
KERNEL_VERSION = 1
STATUSES = ("pass", "fail", "error", "timeout")
SHIPPED = pathlib.Path(__file__).with_name("tuning")
_FOLDER_VARIABLE = "JAXCONV_TUNING_DIR"
# In a problem's description: the batch and the first spatial size, or a norm's rows.
_AMOUNT = re.compile(r"(?<= )n(\d+) (\d+)(?=:)|(?<=^rms_norm )(\d+)")


class TuningWarning(UserWarning):
    """Some tuning records were ignored."""


@dataclasses.dataclass(frozen=True)
class Record:
    """The outcome of one candidate on one problem. docs/tuning.md describes the fields."""

    device: str
    jax: str
    kernel_version: int
    name: str
    problem: str
    config: TileConfig | None
    status: str
    message: str | None = None
    seconds: float | None = None
    peer_seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    beats_xla: bool = False

    @property
    def is_current(self) -> bool:
        return (self.jax, self.kernel_version) == (jax.__version__, KERNEL_VERSION)


def problem_of(spec: ConvSpec | NormCallSpec, backward: bool = False) -> str:
    """Returns the description that a record must share with a call.

    A history counts as padding in the forward pass, and as input in the backward one.
    """
    if isinstance(spec, NormCallSpec):
        words = [f"rms_norm {spec.rows}x{spec.norm.channels}", spec.x_dtype, spec.out_dtype]
        return " ".join([*words, spec.layout.value, *filter(None, [_activation(spec)])])
    geometry, numerics = spec.geometry, spec.numerics
    axes = (
        f"{a.size}:k{a.kernel}s{a.stride}d{a.dilation}p{a.low},{a.high}{a.mode}"
        for a in geometry.axes
    )
    channels = f"{geometry.in_channels}->{geometry.out_channels}/{geometry.groups}"
    words = [f"n{geometry.batch}", *axes, channels, spec.layout.value, spec.x_dtype, spec.w_dtype]
    if numerics.is_portable:
        words += [_unit_words(spec)]
    if backward:  # These decide what runs between the sums, and how wide the cotangent is.
        is_plain = spec.cotangent_format == spec.x_dtype
        rest = {"norm": spec.gamma_dtype, "activation": _activation(spec)}
        rest["cotangents"] = None if is_plain else spec.cotangent_format
        return " ".join(["backward", *words, *(f"{k}={v}" for k, v in rest.items() if v)])
    epilogue = {
        "operands": ",".join(spec.operand_formats),
        "round_sum": numerics.round_sum,
        "round_adds": numerics.round_adds,
        "bias": spec.bias_dtype,
        "residual": spec.residual_dtype,
        "norm": spec.gamma_dtype,
        "activation": _activation(spec),
        "round_result": numerics.round_result,
        "out": ",".join([numerics.out_dtype] * spec.results),
    }
    return " ".join(["forward", *words, *(f"{k}={v}" for k, v in epilogue.items() if v)])


def _unit_words(spec: ConvSpec) -> str:
    return f"{spec.numerics.accumulate}:{formats.half_dtype(*spec.operand_formats)}"


def _activation(spec: ConvSpec | NormCallSpec) -> str | None:
    return None if spec.activation is None else spec.activation.name


def user_folder() -> pathlib.Path:
    if folder := os.environ.get(_FOLDER_VARIABLE):
        return pathlib.Path(folder)
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return pathlib.Path(cache, "jaxconv", "tuning")


def _is_whole_number(value: object) -> bool:
    return isinstance(value, int | float) and value.is_integer()  # Some programs save 8 as 8.0.


def _parse(fields: dict[str, Any]) -> Record:
    if unknown := fields.keys() - Record.__dataclass_fields__ - {"format", "version"}:
        raise ValueError(f"has the unknown key {min(unknown)!r}")
    fields = {"message": None, "seconds": None, "peer_seconds": {}, "beats_xla": False} | fields
    tile = dict.fromkeys(TileConfig.__dataclass_fields__, _is_whole_number)
    for key in ("device", "jax", "name", "problem"):
        store.require(fields, key, str, "text")
    store.require(fields, "kernel_version", _is_whole_number, "an integer")
    store.require(fields, "status", STATUSES, f"one of {', '.join(STATUSES)}")
    store.require(fields, "beats_xla", bool, "true or false")
    store.require(fields, "config", (None, tile), f"null or an object of {', '.join(tile)}")
    if fields["status"] == "pass":
        store.require(fields, "seconds", store.is_positive, "a positive number")
        store.require(fields, "peer_seconds", _has_a_peer, "each peer's seconds")
    if (config := fields["config"]) is not None:
        if unknown := config.keys() - tile:
            raise ValueError(f"has the unknown key {min(unknown)!r} in its config")
        config = {key: int(each) if type(each) is float else each for key, each in config.items()}
        fields["config"] = TileConfig(**config)
    return Record(**{key: fields[key] for key in Record.__dataclass_fields__})


def _has_a_peer(value: Any) -> bool:
    return store.matches(value, {str: store.is_positive}) and not value.keys() <= {"xla"}


FORMAT = store.Format("jaxconv-tuning", 1, _parse)


def _usable(path: pathlib.Path, device: str) -> list[Record]:
    try:
        records, faults = FORMAT.read(path)
    except OSError as error:
        records, faults = [], [f"it cannot be read ({error})"]
    records = [record for record in records if record.device == device]
    if stale := [record for record in records if not record.is_current]:
        faults.append(
            f"{len(stale)} are for JAX {stale[0].jax} and kernel version "
            f"{stale[0].kernel_version}, not {jax.__version__} and {KERNEL_VERSION}"
        )
    if faults:
        shown = "; ".join(faults[:3] + faults[3:][-1:])
        warnings.warn(
            f"Ignoring tuning records in {path}: {shown}. Correct them, or remove them and run "
            "`jaxconv tune` again.",
            TuningWarning,
            stacklevel=2,
        )
    return [record for record in records if record.is_current]


@functools.cache
def passed(device: str) -> dict[str, list[Record]]:
    """Returns the passing records by problem, fastest first. A user's replace shipped ones."""
    if (given := os.environ.get(_FOLDER_VARIABLE)) and not os.path.isdir(given):
        warnings.warn(
            f"{_FOLDER_VARIABLE}={given!r} is not a folder, so none of your tuning records are "
            "used; name the folder that holds them.",
            TuningWarning,
            stacklevel=2,
        )
    latest = {
        (record.problem, record.config): record
        for folder in (SHIPPED, user_folder())
        for path in sorted(folder.glob("*.jsonl"))
        for record in _usable(path, device)
    }
    by_problem: dict[str, list[Record]] = {}
    for record in sorted(latest.values(), key=lambda record: record.seconds or 0):
        good = by_problem.setdefault(record.problem, [])  # One that only failed gets an empty list.
        if record.status == "pass":
            good.append(record)
    return by_problem


def _amount(problem: str) -> int:
    found = _AMOUNT.search(problem)
    return max(math.prod(int(each) for each in found.groups() if each), 1) if found else 1


def _nearest(device: str, problem: str) -> list[Record] | None:
    """Returns the records of this problem, or else of the nearest batch size and length."""
    known, layer = passed(device), _AMOUNT.sub("", problem)
    if problem in known:
        return known[problem]
    alike = [each for each in known if _AMOUNT.sub("", each) == layer]
    nearest = min(alike, key=lambda p: abs(math.log(_amount(p) / _amount(problem))), default=None)
    return None if nearest is None else known[nearest]


def _of_unit(device: str, spec: ConvSpec) -> list[Record]:
    """Returns the records that show the device's sums to be a portable mode's, on any layer.

    There are none if every config failed on some layer.
    """
    word = _unit_words(spec)
    layers = [found for problem, found in passed(device).items() if word in problem.split()]
    found = [record for layer in layers for record in layer if record.config]
    return sorted(found, key=_features, reverse=True) if all(layers) else []


def _features(record: Record) -> tuple[bool, int]:
    assert record.config is not None
    return record.config.aliased, record.config.cluster


def of_call(
    device: str, spec: ConvSpec | NormCallSpec, backward: bool, layer: ConvSpec | None = None
) -> list[Record]:
    """Returns the candidates that passed for this call on this device, fastest first.

    The parts of a differentiated `layer` were checked and timed together, so one record serves all.
    """
    if isinstance(spec, ConvSpec) and spec.numerics.is_portable:
        return [] if backward else _of_unit(device, spec)
    if layer is None:
        return _nearest(device, problem_of(spec, backward)) or []
    if isinstance(spec, ConvSpec):  # It may be one device's part, or many of a vmap's items.
        layer = layer.replace(geometry=spec.geometry, has_history=spec.has_history)
    whole = problem_of(layer.joined(), backward=True)
    if (together := _nearest(device, whole)) is not None:
        return together
    # A record of the sums alone does not say what followed them. The forward pass's record does.
    sums = _nearest(device, re.sub(r" \w+=.*", "", whole)) or []
    fused = _nearest(device, problem_of(layer)) or []
    if isinstance(spec, ConvSpec):
        return sums if backward else of_call(device, spec, backward) or fused
    if any(each.beats_xla for each in fused) and any(each.beats_xla for each in sums):
        return sums
    return [] if backward else of_call(device, spec, backward)
