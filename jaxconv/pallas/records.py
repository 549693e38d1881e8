"""Tuning records: what `jaxconv tune` found on a GPU, and what a call takes from them."""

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
    if folder := os.environ.get("JAXCONV_TUNING_DIR"):
        return pathlib.Path(folder)
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return pathlib.Path(cache, "jaxconv", "tuning")


def _parse(line: bytes) -> Record:
    """Raises ValueError, with the reason, for anything but a whole record."""
    try:
        fields: Any = json.loads(line)
        if (fields.pop("format"), version := fields.pop("version")) != (FORMAT, FORMAT_VERSION):
            raise NotImplementedError(version)
        config = None if fields["config"] is None else TileConfig(**fields["config"])
        record = Record(**fields | {"config": config})
        times: list[Any] = [
            *record.peer_seconds.values(),
            *[record.seconds] * (record.status == "pass"),
        ]
        is_whole = (
            record.status in STATUSES
            and all(isinstance(s, str) for s in (record.device, record.name, record.problem))
            and all(0 < each < math.inf for each in times)
            and all(isinstance(each, int) for each in (fields["config"] or {}).values())
            and isinstance(record.beats_xla, bool)
        )
    except NotImplementedError as error:
        raise ValueError(f"not version {FORMAT_VERSION} of {FORMAT} but {error}") from None
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        is_whole = False
    if not is_whole:
        raise ValueError("damaged")
    return record


def read(path: pathlib.Path) -> tuple[list[Record], list[str]]:
    """The whole records in a file, and what is wrong with its other lines."""
    records, faults = [], []
    lines = path.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines()
    for number, line in enumerate(lines, start=1):
        try:
            records += [_parse(line)] if line.strip() else []
        except ValueError as error:
            faults.append(f"line {number} is {error}")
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
        warnings.warn(
            f"Ignoring tuning records in {path}: {'; '.join(faults[:3] + faults[3:][-1:])}. Remove "
            "them, and run `jaxconv tune` again.",
            TuningWarning,
            stacklevel=2,
        )
    return [record for record in records if record.is_current]


@functools.cache
def passed(device: str) -> dict[str, list[Record]]:
    """By problem, fastest first. A user's record of a candidate replaces a shipped one."""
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
