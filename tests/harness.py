"""Runs one test body on every backend that is present."""

import contextlib
import dataclasses
import functools
import importlib.util
import inspect
import itertools
import os
import pathlib
import re
import shutil
import unittest

import chex
import jax
import numpy as np
import pytest
from absl.testing import parameterized

from jaxconv.check import data
from jaxconv.check.problems import ContractionProblem, ConvProblem
from jaxconv.dispatch import target
from jaxconv.dispatch.implementations import IMPLEMENTATIONS
from jaxconv.sweep.checks import Checks
from jaxconv.testing import ValidationReport, hopper, interpret_pallas

# NVIDIA's plugin can compile with no GPU, but only registers itself if JAX is not looking for one.
if not shutil.which("nvidia-smi") and importlib.util.find_spec("jax_cuda13_plugin"):
    jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))
jax.config.update("jax_num_cpu_devices", 8)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Test processes share a GPU.
if shutil.which("nvidia-smi"):  # Or cuDNN need not repeat its results, nor sum directly.
    os.environ["TF_ENABLE_WINOGRAD_NONFUSED"] = "0"
    _flags = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = f"--xla_gpu_exclude_nondeterministic_ops=true {_flags}".strip()

# The CPU kernels' tests use the default device, and a machine with a GPU may lack llvmlite.
_RUNS_ON_CPU = not shutil.which("nvidia-smi") or os.environ.get("JAX_PLATFORMS") == "cpu"
HAS_CPU_KERNELS = _RUNS_ON_CPU and bool(
    os.environ.get("CI") or importlib.util.find_spec("llvmlite")
)
needs_cpu_kernels = unittest.skipUnless(HAS_CPU_KERNELS, "needs llvmlite, and JAX_PLATFORMS=cpu")

ALL = tuple(name for name in IMPLEMENTATIONS if name != "cpu" or HAS_CPU_KERNELS)
ALL_BUT_PALLAS = tuple(name for name in ALL if name != "pallas")
PURE_JAX = tuple(name for name in ALL if name not in ("cpu", "pallas"))
each_implementation = parameterized.parameters(*ALL)
jitted_and_not = chex.variants(with_jit=True, without_jit=True)


def _marked(mark, test):
    if not (inspect.isfunction(test) or inspect.isclass(test)):
        raise TypeError(f"pytest would not see {mark.name!r} here; put it just above the def.")
    return mark(test)


def exhaustive(test):
    return _marked(pytest.mark.exhaustive, test)


def sampled(one_in):
    return functools.partial(_marked, pytest.mark.sampled(one_in))


def cross(cases, **lists):
    """Like `parameterized.product`, for dicts that need not have the same keys."""
    rows = [dict(zip(lists, row, strict=True)) for row in itertools.product(*lists.values())]
    return parameterized.parameters(case | row for case in cases for row in rows)


def devices():
    """The CPU, then the default accelerator if there is one."""
    return list(dict.fromkeys([jax.devices("cpu")[0], jax.devices()[0]]))


def has_hopper():
    return getattr(jax.devices()[0], "compute_capability", None) == "9.0"


def require_compiler(test):
    if hopper.toolkit() is None and not os.environ.get("CI"):
        test.skipTest("needs NVIDIA's compiler, which the test extra installs on Linux")


def backends(implementation):
    """A context for each backend that can run the implementation. A CPU interprets the kernel."""

    @contextlib.contextmanager
    def context(device):
        interpret = implementation == "pallas" and device.platform == "cpu"
        with (
            jax.default_device(device),
            interpret_pallas() if interpret else contextlib.nullcontext(),
        ):
            yield

    return [
        context(device)
        for device in devices()
        if implementation != "pallas"
        or device.platform == "cpu"
        or getattr(device, "compute_capability", None) == "9.0"
    ]


def dyadic(shape, dtype="bfloat16", seed=0):
    return data.make("dyadic", shape, dtype, data.stream(seed, *shape))


def normal(shape, dtype="float32", seed=0, scale=1.0):
    return data.make("normal", shape, dtype, data.stream(seed, *shape), terms=scale**-2)


def recorded(script, name):
    """The arrays that a script in `fixtures` recorded for one of its cases."""
    with np.load(pathlib.Path(script.__file__).with_suffix(".npz")) as file:
        return {key.split("/")[1]: file[key] for key in file if key.startswith(f"{name}/")}


def case(kind=ConvProblem, **fields):
    defaults = {"name": "test", "in_channels": 8, "out_channels": 8, "kernel": 3}
    return kind(**defaults | fields)


def contraction(subscripts, a_shape, b_shape, **fields):
    return ContractionProblem(
        name="test", subscripts=subscripts, a_shape=a_shape, b_shape=b_shape, **fields
    )


def supports(implementation, problem):
    with interpret_pallas(), jax.enable_x64(problem.needs_x64):
        return problem.explain(implementation, platform="cpu").implementation is not None


def plan(problem, implementation, **changes):
    with jax.enable_x64(problem.needs_x64):
        return problem.explain(implementation, **changes).plan


def least_workspace(problem, implementation, **changes):
    """What the error for an impossible limit says."""
    try:
        plan(problem, implementation, workspace_limit=0, **changes)
    except ValueError as error:
        return int(re.search(r"at least (\d+) bytes", str(error))[1])
    raise AssertionError("A limit of zero was accepted.")


def tiled(problem, implementation, share):
    """The problem with a limit that lies `share` of the way from the least to what it would use."""
    least = max(
        least_workspace(problem, implementation, platform=target.platform_of(device))
        for device in devices()
    )
    spare = max(plan(problem, implementation).workspace_bytes - least, 0)
    return dataclasses.replace(problem, workspace_limit=least + int(share * spare))


def temporary_bytes(problem, implementation):
    with jax.enable_x64(problem.needs_x64):
        lowered = jax.jit(problem.function(implementation)).lower(problem.shapes())
        return lowered.compile().memory_analysis().temp_size_in_bytes


def _has_maps_to_spare():
    """Whether more may be compiled. Each function holds memory maps, and Linux allows 65,530."""
    maps = pathlib.Path("/proc/self/maps")
    return maps.exists() and maps.read_bytes().count(b"\n") < 10_000


class TestCase(chex.TestCase):
    """Each test starts with empty JAX caches, which its parameterized cases then share.

    A cached function would ignore a patch, so cases share nothing in a file that imports `mock`.
    """

    _previous_test = None

    def setUp(self):
        super().setUp()
        test = inspect.unwrap(getattr(type(self), self._testMethodName))
        may_patch = hasattr(inspect.getmodule(type(self)), "mock")
        if may_patch or test is not TestCase._previous_test or not _has_maps_to_spare():
            jax.clear_caches()
        TestCase._previous_test = test

    @classmethod
    def tearDownClass(cls):
        super().tearDownClass()
        jax.clear_caches()

    def assert_bitwise(self, actual, expected):
        report = ValidationReport()
        report.check_bitwise("result", actual, expected)
        report.raise_if_failed()

    def assert_values(self, actual, expected):
        """Equal in float64, where NaN equals NaN and the sign of zero does not count."""
        np.testing.assert_array_equal(
            np.asarray(actual, np.float64), np.asarray(expected, np.float64), strict=True
        )

    def check(self, problem, implementation="xla", transform=lambda call: call):
        """Runs a case's checks on every backend. Where sums are exact, their bits must agree."""
        report = ValidationReport()
        with jax.enable_x64(problem.needs_x64):
            for pattern in problem.patterns:
                checks, outputs = Checks(problem, pattern, transform=transform), []
                for backend in backends(implementation):
                    with backend:
                        outputs.append(checks.run(implementation, report).y)
                if pattern not in data.EXTREME_PATTERNS:
                    self.assertTrue(np.isfinite(outputs[0]).all())
                for output in outputs[1:] if checks.judge.expectation(True).is_exact else ():
                    # Adding zero settles the sign of a zero sum, which fast mode leaves open.
                    cpu, other = (each + np.zeros((), each.dtype) for each in (outputs[0], output))
                    report.check_bitwise("accelerator against CPU", other, cpu, allow_all_zero=True)
        self.assertTrue(report.ok, f"{problem}\n{report}")


class TracingTestCase(TestCase):
    """For tests of how a call is traced or split. Unoptimised machine code compiles faster."""

    is_optimised = False

    def setUp(self):
        super().setUp()
        flag = "jax_disable_most_optimizations"
        self.addCleanup(jax.config.update, flag, jax.config.read(flag))
        jax.config.update(flag, not self.is_optimised and devices()[-1].platform == "cpu")
