"""Trying one candidate: the part of `jaxconv tune` that runs in the child process."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxconv.dispatch import target
from jaxconv.pallas import choice
from jaxconv.pallas.hopper import why_not as why_not_hopper
from jaxconv.spec.target import Target
from jaxconv.sweep import benchmark, candidates, peers, runner
from jaxconv.sweep.candidate_checks import Bench
from jaxconv.sweep.candidates import Candidate
from jaxconv.testing import interpret_pallas

INTERPRETER = "the interpreter"
type Timers = dict[str, Callable[[], float]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(runner.Settings):
    interprets: bool = False


def _simulator(settings: Settings) -> Any:
    return interpret_pallas() if settings.interprets else contextlib.nullcontext()


def find_target(settings: Settings) -> Target:
    """Raises ValueError if the kernels cannot run here."""
    runner.torch_of(settings)
    with _simulator(settings):
        here = target.default_target()
    if settings.interprets:
        return dataclasses.replace(here, interpreter=None, device_kind=INTERPRETER)
    if why_not_hopper(here):
        raise ValueError(jax.local_devices()[0].device_kind)
    return here


class _Trials:
    """A case's arrays and compiled peers, kept from one candidate to the next."""

    def __init__(self, case: Any, settings: Settings) -> None:
        self.bench, self.settings = Bench(case), settings
        self._in_jax = functools.cache(self._compile_peers)

    def _timer(self, function: Any, backward: bool) -> Callable[[], float]:
        return benchmark.compiled_timer(function, self.bench.operands("normal"), backward)[0]

    def _compile_peers(self, backward: bool) -> Timers:
        functions = {"xla": self.bench.function("xla")} | peers.in_jax(self.bench.case)
        return {name: self._timer(function, backward) for name, function in functions.items()}

    def _time(self, own: Callable[[], float], backward: bool) -> dict[str, Any]:
        case, torch = self.bench.case, runner.torch_of(self.settings)
        in_torch, errors = benchmark.torch_timers(case, torch, backward)
        timers = {"pallas": own} | self._in_jax(backward) | in_torch
        seconds = benchmark.interleaved_medians(timers, self.settings.rounds)
        message = "; ".join(f"{peer} was not timed: {why}" for peer, why in errors.items())
        own_seconds = seconds.pop("pallas")
        return {"seconds": own_seconds, "peer_seconds": seconds, "message": message or None}

    def forward(self, candidate: Candidate) -> dict[str, Any]:
        operands = self.bench.operands("normal")
        with choice.forced_config(candidate.config):
            run = jax.jit(self.bench.function("pallas")).lower(operands).compile()
            report = self.bench.check_forward(run)
        if not report.ok:
            return {"status": "fail", "message": str(report.errors[0])}
        fields = self._time(functools.partial(benchmark.seconds_per_call, run, operands), False)
        is_faster = fields["seconds"] < fields["peer_seconds"]["xla"]
        return fields | {"status": "pass", "beats_xla": is_faster}

    def backward(self) -> dict[str, Any]:
        """It is timed with the forward pass, and judged against "xla" without it."""
        report = self.bench.check_backward()
        if not report.ok:
            return {"status": "fail", "message": str(report.errors[0])}
        fields = self._time(self._timer(self.bench.function("pallas"), True), True)
        timers = {
            "pallas": self._timer(self.bench.function("pallas"), False),
            "xla": self._in_jax(False)["xla"],
        }
        forward = benchmark.interleaved_medians(timers, self.settings.rounds)
        gain = fields["peer_seconds"]["xla"] - fields["seconds"]
        return fields | {"status": "pass", "beats_xla": gain > forward["xla"] - forward["pallas"]}


_trials: dict[str, _Trials] = {}


def attempt(candidate: Candidate, settings: Settings) -> dict[str, Any]:
    """The fields of its record."""
    if (digest := candidate.case.digest()) not in _trials:
        _trials.clear()
        jax.clear_caches()
        _trials[digest] = _Trials(candidate.case, settings)
    trials = _trials[digest]
    try:
        with _simulator(settings):
            return trials.backward() if candidate.backward else trials.forward(candidate)
    except Exception as error:
        return {"status": "error", "message": f"{type(error).__name__}: {error}"[:2000]}


def assemble(candidate: Candidate) -> tuple[int, int, bool]:
    """Its most registers, spilled bytes, and whether any wgmma is serialised."""
    from jaxconv.testing import hopper  # Importing Pallas is slow.

    case, shapes = candidate.case, candidates.shapes_of(candidate.case)
    with choice.forced_config(candidate.config):
        if candidate.backward:
            gradients = case.gradient_function("pallas")
            assembly = hopper.compile_for_hopper(gradients, shapes, case.output_type())
        else:
            assembly = hopper.compile_for_hopper(Bench(case).function("pallas"), shapes)
    return assembly.registers, assembly.spilled_bytes, assembly.serialised
