"""Tuning records: what `jaxconv tune` found on a GPU, and what a call takes from them."""

import codecs
import dataclasses
import functools
import json
import math
import os
import pathlib
import warnings
from typing import Any

import jax

from jaxconv.pallas.tiling import TileConfig
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.norm import RmsNormSpec

FORMAT, FORMAT_VERSION = "jaxconv-tuning", 1
# Raise it whenever a kernel changes so that what was measured no longer holds.
KERNEL_VERSION = 1
STATUSES = ("pass", "fail", "error", "timeout")
SHIPPED = pathlib.Path(__file__).with_name("tuning")
_FOLDER_VARIABLE = "JAXCONV_TUNING_DIR"


class TuningWarning(UserWarning):
    """Some tuning records were ignored."""


@dataclasses.dataclass(frozen=True)
class Record:
    """One candidate on one problem. The manual describes the fields."""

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

    def line(self) -> str:
        fields = {"format": FORMAT, "version": FORMAT_VERSION} | dataclasses.asdict(self)
        return json.dumps(fields, allow_nan=False) + "\n"


def problem_of(spec: ConvSpec | RmsNormSpec, backward: bool = False) -> str:
    """What a record must share with a call. A history counts as padding, or backward as input."""
    if isinstance(spec, RmsNormSpec):
        words = [f"rms_norm {spec.rows}x{spec.norm.channels}", spec.x_dtype, spec.out_dtype]
        return " ".join([*words, spec.layout.value, *filter(None, [_activation(spec)])])
    geometry, numerics = spec.geometry, spec.numerics
    axes = (
        f"{a.size}:k{a.kernel}s{a.stride}d{a.dilation}p{a.low},{a.high}{a.mode}"
        for a in geometry.axes
    )
    channels = f"{geometry.in_channels}->{geometry.out_channels}/{geometry.groups}"
    words = [f"n{geometry.batch}", *axes, channels, spec.layout.value, spec.x_dtype, spec.w_dtype]
    if backward:
        return " ".join(["backward", *words])
    epilogue = {
        "operands": ",".join(spec.operand_formats),
        "round_sum": numerics.round_sum,
        "bias": spec.bias_dtype,
        "residual": spec.residual_dtype,
        "norm": spec.gamma_dtype,
        "activation": _activation(spec),
        "round_result": numerics.round_result,
        "out": ",".join([numerics.out_dtype] * spec.results),
    }
    return " ".join(["forward", *words, *(f"{k}={v}" for k, v in epilogue.items() if v)])


def _activation(spec: ConvSpec | RmsNormSpec) -> str | None:
    return None if spec.activation is None else spec.activation.name


def user_folder() -> pathlib.Path:
    if folder := os.environ.get(_FOLDER_VARIABLE):
        return pathlib.Path(folder)
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return pathlib.Path(cache, "jaxconv", "tuning")


def _is_whole_number(value: Any) -> bool:
    return isinstance(value, int | float) and value.is_integer()


def _is_seconds(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def _is_config(value: Any) -> bool:
    has_keys = isinstance(value, dict) and value.keys() == TileConfig.__dataclass_fields__.keys()
    return has_keys and all(map(_is_whole_number, value.values()))


def _check_values(fields: dict[str, Any]) -> None:
    def require(key: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise ValueError(f"has {key}={fields[key]!r:.200}, not {wanted}")

    for key in ("device", "jax", "name", "problem"):
        require(key, isinstance(fields[key], str), "text")
    require("kernel_version", _is_whole_number(fields["kernel_version"]), "an integer")
    require("status", fields["status"] in STATUSES, f"one of {', '.join(STATUSES)}")
    require("beats_xla", isinstance(fields["beats_xla"], bool), "true or false")
    config, peers = fields["config"], fields["peer_seconds"]
    keys = ", ".join(TileConfig.__dataclass_fields__)
    require("config", config is None or _is_config(config), f"null or an object of {keys}")
    if fields["status"] == "pass":
        require("seconds", _is_seconds(fields["seconds"]), "a positive number")
        are_times = isinstance(peers, dict) and all(map(_is_seconds, peers.values()))
        require("peer_seconds", are_times and not peers.keys() <= {"xla"}, "each peer's seconds")


def _parse(line: bytes) -> Record:
    """For anything but a whole record, raises ValueError with what to say of the line."""
    try:
        fields = json.loads(line.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError("is not UTF-8 text") from None
    except (RecursionError, ValueError) as error:
        reason = str(error)
        if isinstance(error, json.JSONDecodeError):  # Its own text would say line 1.
            reason = f"{error.msg}: column {error.colno}, {error.doc[error.pos :][:20]!r}"
        raise ValueError(f"is not JSON ({reason})") from None
    if not isinstance(fields, dict):
        raise ValueError(f"is not a JSON object but {fields!r:.20}")
    for key, wanted in (("format", FORMAT), ("version", FORMAT_VERSION)):
        if (value := fields.pop(key, None)) != wanted:
            raise ValueError(f"has {key}={value!r:.60}, not {wanted!r}")
    if unknown := fields.keys() - Record.__dataclass_fields__:
        raise ValueError(f"has the unknown key {min(unknown)!r}")
    for field in dataclasses.fields(Record):
        is_required = field.default is field.default_factory is dataclasses.MISSING
        if is_required and field.name not in fields:
            raise ValueError(f"lacks the key {field.name!r}")
    record = Record(**fields)
    _check_values(vars(record))
    if fields["config"] is None:
        return record
    # Some programs save 8 as 8.0.
    config: Any = {k: int(v) if isinstance(v, float) else v for k, v in fields["config"].items()}
    return dataclasses.replace(record, config=TileConfig(**config))


def read(path: pathlib.Path) -> tuple[list[Record], list[str]]:
    """The whole records in a file, and what is wrong with its other lines."""
    records, faults = [], []
    lines = path.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines()
    for number, line in enumerate(lines, start=1):
        try:
            records += [_parse(line)] if line.strip() else []
        except ValueError as error:
            faults.append(f"line {number} {error}")
    return records, faults


def _usable(path: pathlib.Path, device: str) -> list[Record]:
    try:
        records, faults = read(path)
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
    """By problem, fastest first. A user's record of a candidate replaces a shipped one."""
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
    good = (record for record in latest.values() if record.status == "pass")
    for record in sorted(good, key=lambda record: record.seconds or 0):
        by_problem.setdefault(record.problem, []).append(record)
    return by_problem


def of_call(device: str, spec: ConvSpec | RmsNormSpec, backward: bool) -> list[Record]:
    """The candidates that passed for this call on this device, fastest first."""
    return passed(device).get(problem_of(spec, backward), [])
