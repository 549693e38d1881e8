"""Tries one candidate: the part of `jaxconv tune` that runs in the child process."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import jax

from jaxconv.check.problems import Keywords
from jaxconv.dispatch import target
from jaxconv.pallas import choice
from jaxconv.pallas.hopper import why_not as why_not_hopper
from jaxconv.spec.target import Target
from jaxconv.sweep import benchmark, peers, runner
from jaxconv.sweep.benchmark import Timers
from jaxconv.sweep.tune import candidates
from jaxconv.sweep.tune.candidates import Candidate
from jaxconv.sweep.tune.checks import DeviceChecks
from jaxconv.testing import interpret_pallas

INTERPRETER = "the interpreter"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(runner.Timing):
    interprets: bool = False


def _interpreter(settings: Settings) -> contextlib.AbstractContextManager[None]:
    return interpret_pallas() if settings.interprets else contextlib.nullcontext()


def find_target(settings: Settings) -> Target:
    """Returns the local GPU. Raises ValueError, with the device's name, if it is no Hopper."""
    settings.torch()
    with _interpreter(settings):
        here = target.default_target()
    if settings.interprets:
        return dataclasses.replace(here, interpreter=None, device_kind=INTERPRETER)
    if why_not_hopper(here):
        raise ValueError(jax.local_devices()[0].device_kind)
    return here


class _Shared:
    """A problem's arrays and compiled peers, kept from one candidate to the next."""

    def __init__(self, problem: candidates.Tunable, settings: Settings) -> None:
        self.checks, self.settings = DeviceChecks(problem), settings
        self._in_jax = functools.cache(self._compile_peers)

    def _timer(self, function: Callable, backward: bool) -> Callable[[], float]:
        return benchmark.compiled_timer(function, self.checks.operands("normal"), backward)[0]

    def _compile_peers(self, backward: bool) -> Timers:
        functions = {"xla": self.checks.function("xla")} | peers.in_jax(self.checks.problem)
        return {name: self._timer(function, backward) for name, function in functions.items()}

    def _time(self, own: Callable[[], float], backward: bool) -> Keywords:
        problem, torch = self.checks.problem, self.settings.torch()
        in_torch, errors = benchmark.torch_timers(problem, torch, backward)
        timers = {"pallas": own} | self._in_jax(backward) | in_torch
        seconds = benchmark.interleaved_medians(timers, self.settings.rounds)
        message = "; ".join(f"{peer} was not timed: {why}" for peer, why in errors.items())
        own_seconds = seconds.pop("pallas")
        return {"seconds": own_seconds, "peer_seconds": seconds, "message": message or None}

    def forward(self, candidate: Candidate) -> Keywords:
        operands = self.checks.operands("normal")
        with choice.forced_config(candidate.config):
            run = jax.jit(self.checks.function("pallas")).lower(operands).compile()
            report = self.checks.check_forward(run)
        if not report.ok:
            return {"status": "fail", "message": str(report.errors[0])}
        fields = self._time(functools.partial(benchmark.seconds_per_call, run, operands), False)
        is_faster = fields["seconds"] < fields["peer_seconds"]["xla"]
        return fields | {"status": "pass", "beats_xla": is_faster}

    def backward(self) -> Keywords:
        """Times both passes together, as a differentiated call with this record will run them."""
        report = self.checks.check_backward()
        if not report.ok:
            return {"status": "fail", "message": str(report.errors[0])}
        fields = self._time(self._timer(self.checks.function("pallas"), True), True)
        is_faster = fields["seconds"] < fields["peer_seconds"]["xla"]
        return fields | {"status": "pass", "beats_xla": is_faster}


_shared: dict[str, _Shared] = {}


def attempt(candidate: Candidate, settings: Settings) -> Keywords:
    """Checks and times a candidate, and returns the fields of its record."""
    if (digest := candidate.problem.digest()) not in _shared:
        _shared.clear()
        jax.clear_caches()
        _shared[digest] = _Shared(candidate.problem, settings)
    shared = _shared[digest]
    try:
        with _interpreter(settings):
            return shared.backward() if candidate.backward else shared.forward(candidate)
    except Exception as error:
        return {"status": "error", "message": f"{type(error).__name__}: {error}"[:2000]}


def assemble(candidate: Candidate) -> tuple[int, int, bool]:
    """Compiles a candidate. Returns its registers, spilled bytes and if wgmmas are serialised."""
    from jaxconv.testing import hopper  # Importing Pallas is slow.

    problem, shapes = candidate.problem, candidates.shapes_of(candidate.problem)
    with choice.forced_config(candidate.config):
        if candidate.backward:
            gradients = problem.gradient_function("pallas")
            assembly = hopper.compile_for_hopper(gradients, shapes, problem.output_type())
        else:
            assembly = hopper.compile_for_hopper(DeviceChecks(problem).function("pallas"), shapes)
    return assembly.registers, assembly.spilled_bytes, assembly.serialised
