"""The part of a sweep that uses a device. A `Worker` calls these functions in its process."""

import contextlib
import copy
import dataclasses
import functools
import importlib.metadata
import os
import pathlib
import platform
from collections.abc import Iterator, Sequence

import jax
import numpy as np

import jaxconv
from jaxconv.check import user_function
from jaxconv.check.problems import (
    ConvProblem,
    GradientProblem,
    NormProblem,
    Problem,
    RmsNormProblem,
)
from jaxconv.check.report import ValidationReport
from jaxconv.check.verdict import Verdict
from jaxconv.sweep import benchmark
from jaxconv.sweep.checks import Checks
from jaxconv.sweep.results import Environment, Outcome
from jaxconv.sweep.torch_process import Torch
from jaxconv.testing import interpret_pallas


@dataclasses.dataclass(frozen=True)
class Timing:
    """How to time: the turns that each contender gets, and a Python that has PyTorch."""

    rounds: int
    torch_python: str | None

    def torch(self) -> Torch | None:
        if self.torch_python is None:
            return None
        if not _start_torch(self.torch_python).is_alive:
            _start_torch.cache_clear()
        return _start_torch(self.torch_python)


_start_torch = functools.cache(Torch)


def environment(timing: Timing | None) -> Environment:
    """Returns the device and the library versions, as a result records them."""
    device = jax.local_devices()[0]
    versions = {"jaxconv": jaxconv.__version__, "python": platform.python_version()}
    for package in ("jax", "jaxlib", "numpy"):
        versions[package] = importlib.metadata.version(package)
    if timing and (torch := timing.torch()):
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


class _Shared:
    """What the implementations of one problem share, from one call of the worker to the next."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.checks = functools.cache(functools.partial(Checks, problem))
        self.is_in_jax = functools.cache(self._is_in_jax)

    def _is_in_jax(self, name: str) -> bool:
        """Returns whether it gives JAX arrays. A user's function is called once to find out."""
        if not user_function.is_named(name):
            return True
        return isinstance(self.problem.function(name)(self.problem.make_arrays("ones")), jax.Array)


_current: list[_Shared] = []


def _shared(problem: Problem) -> _Shared:
    if not _current or _current[0].problem != problem:
        forget()
        _current.append(_Shared(problem))
    return _current[0]


def forget() -> None:
    """Frees the last problem's arrays and programs, of which thousands would fill the memory."""
    if _current:
        _current.clear()
        jax.clear_caches()


def prepare(problem: Problem, name: str) -> None:
    """Does the work that should not count against an implementation's timeout."""
    # An error here comes again in `check`, which records it.
    with contextlib.suppress(Exception), jax.enable_x64(problem.needs_x64):
        if user_function.is_named(name):
            user_function.load(name)
        is_builtin = not user_function.is_named(name)
        is_forward = is_builtin or not user_function.is_backward(name)
        for checks in map(_shared(problem).checks, problem.patterns):
            if "forward" in problem.checks and is_forward:
                stated = checks.judge.expectation(is_builtin)
                _ = stated.expected, stated.bound
            if "gradients" in problem.checks and is_builtin:
                _ = checks.gradients


def check(problem: Problem, name: str) -> Outcome:
    """Checks one implementation on each pattern. What it raises becomes the outcome."""
    shared, outcome = _shared(problem), Outcome("pass")
    with _recording_errors([outcome]), jax.enable_x64(shared.problem.needs_x64):
        try:
            is_users = user_function.is_named(name)
            if is_users and user_function.is_backward(name):
                return _check_backward(shared, name)
            skipped = _skipped(shared, name) if is_users else {}
            outcome.interpreted = not is_users and _must_interpret(problem, name)
        except NotImplementedError as error:
            return Outcome("unsupported", str(error) or "it raised NotImplementedError")
        outcome.message = "; ".join(f"no {k} check: {why}" for k, why in skipped.items()) or None
        verdicts: list[Verdict | None] = []
        for pattern in problem.patterns:
            report = ValidationReport()
            with interpret_pallas() if outcome.interpreted else contextlib.nullcontext():
                run = shared.checks(pattern).run(name, report, skipped)
            outcome.add(report)
            outcome.digests[pattern] = run.digests
            verdicts += run.verdicts
        _add_findings(outcome, verdicts, is_users)
    return outcome


def _check_backward(shared: _Shared, name: str) -> Outcome:
    """Checks the gradients that a backward kernel returns, whatever the problem's checks are."""
    problem, outcome, verdicts = shared.problem, Outcome("pass"), []
    if not (names := problem.gradient_names()):
        raise NotImplementedError("it takes dy, but this case has no backward pass to check")
    arrays = problem.make_arrays("ones")
    dy = problem.to_memory("y", np.ones(problem.output_type().shape, problem.output_type().dtype))
    given = user_function.backward(name, *problem.user_arguments(arrays), dy, problem.gradients)
    if not (wanted := [each for each in problem.gradients or names if each in given]):
        raise NotImplementedError(
            f"it gives no gradient of {' or '.join(problem.gradients or names)}"
        )
    for of in wanted:
        keywords = GradientProblem.build(problem, of).essential_keywords()
        if missing := user_function.not_taken(name, keywords):
            raise NotImplementedError(f"it takes no {' or '.join(missing)}")
    for pattern in problem.patterns:
        report = ValidationReport()
        verdicts += [shared.checks(pattern).check_gradient(name, of, report) for of in wanted]
        outcome.add(report)
    _add_findings(outcome, verdicts, is_users=True)
    return outcome


def _add_findings(outcome: Outcome, verdicts: list[Verdict | None], is_users: bool) -> None:
    """Adds the best diagnosis, or says that a user's function passed on data that shows nothing."""
    judged = [each for each in verdicts if each is not None]
    if failed := sorted((each for each in judged if each.failed_test), key=lambda v: not v.causes):
        outcome.diagnosis = " ".join(failed[0].findings())
    elif (
        is_users
        and judged
        and not outcome.errors
        and not any(each.is_conclusive for each in judged)
    ):
        outcome.status, outcome.message = "unsupported", str(judged[0]).splitlines()[0]


def _must_interpret(problem: Problem, name: str) -> bool:
    """Returns whether only the interpreter can run it. Raises NotImplementedError if none may."""
    if (reason := problem.why_unsupported(name)) is None:
        return False
    with interpret_pallas():
        reason = problem.why_unsupported(name)
    if reason or not (isinstance(problem, ConvProblem | RmsNormProblem) and problem.interpret):
        raise NotImplementedError(
            reason or "it needs a Hopper GPU, or interpret = true in the config"
        )
    return True


def _skipped(shared: _Shared, name: str) -> dict[str, str]:
    """Returns why a user's function cannot get some checks. Raises NotImplementedError for all."""
    problem = shared.problem
    if isinstance(problem, ConvProblem) and problem.packed:
        raise NotImplementedError("only jaxconv reads packed weights")
    if missing := user_function.not_taken(name, problem.essential_keywords()):
        raise NotImplementedError(f"it takes no {' or '.join(missing)}")
    reasons = dict.fromkeys(("im2col", "prenorm", "whole"), "that check is of jaxconv's own")
    if user_function.takes_torch(name) and not problem.gradient_names():
        reasons["gradients"] = "only a JAX function's can be checked for this case"
    elif not (user_function.takes_torch(name) or shared.is_in_jax(name)):
        reasons["gradients"] = "it is not a JAX function, nor one on torch.Tensor"
    keyword = "out_dtype" if isinstance(problem, NormProblem) else "numerics"
    if user_function.not_taken(name, [keyword]):
        reasons["fused"] = f"it takes no {keyword}"
    skipped = {check: reasons[check] for check in problem.checks if check in reasons}
    if len(skipped) == len(problem.checks):
        raise NotImplementedError(skipped[problem.checks[0]])
    return skipped


def time_together(
    problem: Problem, outcomes: dict[str, Outcome], timing: Timing
) -> dict[str, Outcome]:
    """Returns these implementations' outcomes with their figures added."""
    shared, outcomes = _shared(problem), copy.deepcopy(outcomes)
    shared.checks.cache_clear()
    with _recording_errors(list(outcomes.values())), jax.enable_x64(problem.needs_x64):
        is_in_jax = {name: shared.is_in_jax(name) for name in outcomes}
        figures = benchmark.measure(shared.problem, is_in_jax, timing.rounds, timing.torch())
        for name, outcome in outcomes.items():
            outcome.benchmark = figures[name]
    return outcomes


@contextlib.contextmanager
def _recording_errors(outcomes: Sequence[Outcome]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        full = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
        for outcome in outcomes:
            outcome.status = "error"
            outcome.message = f"{'out of memory' if full else type(error).__name__}: {error}"
