"""Timing implementations beside their peers, in turns, so that all see the same machine."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxconv.spec import formats
from jaxconv.sweep import peers
from jaxconv.sweep.case import Case
from jaxconv.sweep.torch_process import Torch

_SAMPLE_SECONDS = 0.05
# Thread pools spin for a moment after their work, which would slow the next contender.
_PAUSE_SECONDS = 0.02


def measure(
    case: Case, implementations: Sequence[str], rounds: int, torch: Torch | None
) -> dict[str, dict[str, Any]]:
    """For each implementation, the figures of "forward" and, if checked, "forward_backward"."""
    arrays = jax.device_put(case.make_arrays("normal"))
    contenders = {name: (case.function(name), case.prepared(arrays)) for name in implementations}
    contenders |= {name: (function, arrays) for name, function in peers.in_jax(case).items()}
    figures: dict[str, dict[str, Any]] = {name: {} for name in implementations}
    for backward in (False, True) if "gradients" in case.checks else (False,):
        timers: dict[str, Callable[[], float]] = {}
        temporary, peer_errors = {}, {}
        for name, (function, operands) in contenders.items():
            if not case.is_in_jax(name):
                if not backward:
                    timers[name] = functools.partial(seconds_per_call, function, operands)
                continue
            try:
                timers[name], temporary[name] = compiled_timer(function, operands, backward)
            except jax.errors.JaxRuntimeError as error:
                if name in implementations:
                    raise
                peer_errors[name] = str(error)
        in_torch, torch_errors = torch_timers(case, torch, backward)
        timers, peer_errors = timers | in_torch, peer_errors | torch_errors
        seconds = interleaved_medians(timers, rounds)
        flops = case.flops * (3 if backward else 1)
        others = {name: each for name, each in seconds.items() if name not in implementations}
        for name in (name for name in implementations if name in seconds):
            figures[name]["forward_backward" if backward else "forward"] = {
                "seconds": seconds[name],
                "flops_per_second": flops / seconds[name],
                "temporary_bytes": temporary.get(name),
                "peer_seconds": others,
                "speedup": {peer: each / seconds[name] for peer, each in others.items()},
                "peer_errors": peer_errors,
                "rounds": rounds,
            }
    return figures


def torch_timers(
    case: Case, torch: Torch | None, backward: bool
) -> tuple[dict[str, Callable[[], float]], dict[str, str]]:
    """By peer: the timers, and why the others have none."""
    timers, errors = {}, {}
    for dtype in _torch_dtypes(case, torch):
        assert torch is not None
        device = "cpu" if jax.default_backend() == "cpu" else "cuda"
        try:
            timers[f"torch_{dtype}"] = torch.timer(case.spec(), dtype, device, backward)
        except ChildProcessError as error:
            errors[f"torch_{dtype}"] = str(error)
    return timers, errors


def _torch_dtypes(case: Case, torch: Torch | None) -> list[str]:
    if torch is None or not peers.is_plain_layer(case):
        return []
    dtype = peers.operand_dtype(case.spec())
    if jax.default_backend() != "cpu":
        return [dtype] if torch.has_cuda else []
    # Few CPUs have half-precision arithmetic, so float32 is what PyTorch's users run there.
    return [formats.promote(dtype, "float32"), *["bfloat16"] * (dtype == "bfloat16")]


def compiled_timer(
    function: Callable[[Any], jax.Array], operands: Any, backward: bool
) -> tuple[Callable[[], float], int]:
    def with_gradients(operands: Any, cotangent: jax.Array) -> Any:
        y, pull_back = jax.vjp(function, operands)
        return y, pull_back(cotangent)

    arguments = (operands, jax.jit(function)(operands)) if backward else (operands,)
    compiled = jax.jit(with_gradients if backward else function).lower(*arguments).compile()
    jax.block_until_ready(compiled(*arguments))
    memory: Any = compiled.memory_analysis()
    return functools.partial(seconds_per_call, compiled, *arguments), memory.temp_size_in_bytes


def seconds_per_call(function: Callable[..., Any], *arguments: Any) -> float:
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _SAMPLE_SECONDS or not calls:
        jax.block_until_ready(function(*arguments))
        calls += 1
    return elapsed / calls


def interleaved_medians(timers: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in timers}
    names = list(timers)
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            time.sleep(_PAUSE_SECONDS)
            samples[name].append(timers[name]())
    return {name: statistics.median(each) for name, each in samples.items()}
