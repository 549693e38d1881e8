"""Running one case: the part of a sweep that uses a device."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import os
import pathlib
import platform
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

import jaxconv
from jaxconv.sweep import benchmark, user_function
from jaxconv.sweep.case import Case
from jaxconv.sweep.contraction_trial import ContractionTrial
from jaxconv.sweep.conv_case import ConvCase
from jaxconv.sweep.conv_trial import ConvTrial
from jaxconv.sweep.norm_case import NormCase
from jaxconv.sweep.norm_trial import NormTrial
from jaxconv.sweep.results import Outcome
from jaxconv.sweep.torch_process import Torch
from jaxconv.sweep.trial import Trial
from jaxconv.testing import ValidationReport, interpret_pallas


@dataclasses.dataclass(frozen=True)
class Settings:
    """`rounds` is 0 unless the sweep is a benchmark."""

    rounds: int = 0
    torch_python: str | None = None


_start_torch = functools.cache(Torch)


def torch_of(settings: Settings) -> Torch | None:
    if settings.torch_python is None:
        return None
    if not _start_torch(settings.torch_python).alive:
        _start_torch.cache_clear()
    return _start_torch(settings.torch_python)


def environment(settings: Settings) -> dict[str, Any]:
    device = jax.local_devices()[0]
    versions = {"jaxconv": jaxconv.__version__, "python": platform.python_version()}
    for package in ("jax", "jaxlib", "numpy"):
        versions[package] = importlib.metadata.version(package)
    if torch := torch_of(settings):
        versions["torch"] = torch.version
    kind = _processor() if device.platform == "cpu" else device.device_kind
    return {
        "device": {"platform": device.platform, "kind": kind, "host_cores": os.cpu_count()},
        "versions": versions,
    }


def _processor() -> str:
    cpuinfo = pathlib.Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def trial_of(case: Case, pattern: str, **options: Any) -> Trial:
    if isinstance(case, NormCase):
        return NormTrial(case, pattern, **options)
    return (ConvTrial if isinstance(case, ConvCase) else ContractionTrial)(case, pattern, **options)


def oracle_digests(case: Case) -> dict[str, dict[str, str]]:
    return {pattern: trial_of(case, pattern).expected_digests() for pattern in case.patterns}


def run_case(case: Case, implementations: Sequence[str], settings: Settings) -> dict[str, Outcome]:
    """Never raises for a case's own faults: they become outcomes."""
    start = time.perf_counter()
    with jax.enable_x64(case.needs_x64):
        outcomes = {name: _outcome_before_running(case, name) for name in implementations}
        for pattern in case.patterns:
            _check_pattern(case, pattern, outcomes)
        timed = [
            name
            for name, each in outcomes.items()
            if each.status == "pass" and not each.interpreted
        ]
        if settings.rounds and timed:
            with _recording_errors([outcomes[name] for name in timed]):
                figures = benchmark.measure(case, timed, settings.rounds, torch_of(settings))
                for name in timed:
                    outcomes[name].benchmark = figures[name]
    jax.clear_caches()  # Thousands of compiled cases would otherwise fill the memory.
    for outcome in outcomes.values():
        outcome.case_seconds = round(time.perf_counter() - start, 3)
    return outcomes


def _outcome_before_running(case: Case, name: str) -> Outcome:
    outcome = Outcome("pass")
    with _recording_errors([outcome]):
        try:
            reason = case.why_unsupported(name)
            if not reason and user_function.is_named(name):
                case.is_in_jax(name)  # The first call, in which it may refuse.
                unchecked = case.unchecked(name).items()
                outcome.message = (
                    "; ".join(f"no {check} check: {why}" for check, why in unchecked) or None
                )
        except NotImplementedError as error:
            reason = str(error) or "it raised NotImplementedError"
        if reason and name == "pallas" and isinstance(case, ConvCase | NormCase):
            with interpret_pallas():
                reason = case.why_unsupported(name)
            outcome.interpreted = reason is None and case.interpret
            if reason is None and not case.interpret:
                reason = "it needs a Hopper GPU, or interpret = true in the config"
        if reason:
            outcome.status, outcome.message = "unsupported", reason
    return outcome


def _check_pattern(case: Case, pattern: str, outcomes: dict[str, Outcome]) -> None:
    running = {name: each for name, each in outcomes.items() if each.status in ("pass", "fail")}
    if not running:
        return
    with _recording_errors(list(running.values())):
        trial = trial_of(case, pattern)
        for name, outcome in running.items():
            report = ValidationReport()
            simulator = interpret_pallas() if outcome.interpreted else contextlib.nullcontext()
            with _recording_errors([outcome]), simulator:
                y = trial.run(name, report)
                outcome.add(report)
                if user_function.is_named(name) and "forward" in case.checks:
                    _explain(trial, y, outcome)
            outcome.digests[pattern] = trial.digests


def _explain(trial: Trial, y: np.ndarray, outcome: Outcome) -> None:
    """Adds the first diagnosis. One that finds a cause fails a result that is within its bound."""
    if outcome.diagnosis is None and (verdict := trial.verdict(y)):
        outcome.diagnosis = " ".join(verdict.findings()) or None
        if verdict.causes and outcome.status == "pass":
            outcome.status = "fail"
            outcome.message = f"{trial.pattern} forward: within the bound, but a fault fits better"


@contextlib.contextmanager
def _recording_errors(outcomes: list[Outcome]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        full = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
        for outcome in outcomes:
            outcome.status = "error"
            outcome.message = f"{'out of memory' if full else type(error).__name__}: {error}"
