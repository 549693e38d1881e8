"""Times implementations beside their peers, in turns, so that all see the same machine."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

from jaxconv.check.problems import Arrays, Problem
from jaxconv.spec import formats
from jaxconv.sweep import peers
from jaxconv.sweep.torch_process import Torch

type Timers = dict[str, Callable[[], float]]  # Each returns the seconds that one call takes.
_SAMPLE_SECONDS = 0.05
# Thread pools spin for a moment after their work, which would slow the next contender.
_PAUSE_SECONDS = 0.02


def measure(
    problem: Problem, is_in_jax: dict[str, bool], rounds: int, torch: Torch | None
) -> dict[str, dict[str, Any]]:
    """Returns each implementation's figures for "forward" and, if checked, "forward_backward".

    `is_in_jax` names the implementations. One that is not in JAX is timed forward, as it is.
    """
    arrays = jax.device_put(problem.make_arrays("normal"))
    contenders = {name: (problem.function(name), problem.prepared(arrays)) for name in is_in_jax}
    contenders |= {name: (function, arrays) for name, function in peers.in_jax(problem).items()}
    figures: dict[str, dict[str, Any]] = {name: {} for name in is_in_jax}
    for backward in (False, True) if "gradients" in problem.checks else (False,):
        timers: Timers = {}
        temporary, peer_errors = {}, {}
        for name, (function, operands) in contenders.items():
            if not is_in_jax.get(name, True):
                if not backward:
                    timers[name] = functools.partial(seconds_per_call, function, operands)
                continue
            try:
                timers[name], temporary[name] = compiled_timer(function, operands, backward)
            except jax.errors.JaxRuntimeError as error:
                if name in figures:
                    raise
                peer_errors[name] = str(error)
        in_torch, torch_errors = torch_timers(problem, torch, backward)
        seconds = interleaved_medians(timers | in_torch, rounds)
        flops = problem.flops * (3 if backward else 1)
        others = {name: each for name, each in seconds.items() if name not in figures}
        for name in figures.keys() & seconds:
            figures[name]["forward_backward" if backward else "forward"] = {
                "seconds": seconds[name],
                "flops_per_second": flops / seconds[name],
                "temporary_bytes": temporary.get(name),
                "peer_seconds": others,
                "speedup": {peer: each / seconds[name] for peer, each in others.items()},
                "peer_errors": peer_errors | torch_errors,
                "rounds": rounds,
            }
    return figures


def torch_timers(
    problem: Problem, torch: Torch | None, backward: bool
) -> tuple[Timers, dict[str, str]]:
    """Returns a timer for each of PyTorch's types, and the errors of those that it cannot run."""
    timers, errors = {}, {}
    for dtype in _torch_dtypes(problem, torch):
        assert torch is not None
        device = "cpu" if jax.default_backend() == "cpu" else "cuda"
        try:
            timers[f"torch_{dtype}"] = torch.timer(problem.spec(), dtype, device, backward)
        except ChildProcessError as error:
            errors[f"torch_{dtype}"] = str(error)
    return timers, errors


def _torch_dtypes(problem: Problem, torch: Torch | None) -> list[str]:
    if torch is None or not peers.is_plain_layer(problem):
        return []
    dtype = peers.operand_dtype(problem.spec())
    if jax.default_backend() != "cpu":
        return [dtype] if torch.has_cuda else []
    # Few CPUs have half-precision arithmetic, so float32 is what PyTorch's users run there.
    return ["float32", dtype] if dtype == "bfloat16" else [formats.promote(dtype, "float32")]


def compiled_timer(
    function: Callable[[Arrays], jax.Array], operands: Arrays, backward: bool
) -> tuple[Callable[[], float], int]:
    """Returns a timer of the compiled function, and its temporary bytes."""

    def with_gradients(operands: Arrays, cotangent: jax.Array) -> object:
        y, pull_back = jax.vjp(function, operands)
        return y, pull_back(cotangent)

    arguments = (operands, jax.jit(function)(operands)) if backward else (operands,)
    compiled = jax.jit(with_gradients if backward else function).lower(*arguments).compile()
    jax.block_until_ready(compiled(*arguments))
    memory: Any = compiled.memory_analysis()
    return functools.partial(seconds_per_call, compiled, *arguments), memory.temp_size_in_bytes


def seconds_per_call(function: Callable[..., object], *arguments: object) -> float:
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _SAMPLE_SECONDS or not calls:
        jax.block_until_ready(function(*arguments))
        calls += 1
    return elapsed / calls


def interleaved_medians(timers: Timers, rounds: int) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in timers}
    names = list(timers)
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            time.sleep(_PAUSE_SECONDS)
            samples[name].append(timers[name]())
    return {name: statistics.median(each) for name, each in samples.items()}
