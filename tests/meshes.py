"""Runs a case on eight CPU devices, forward and backward, and compares it with the oracle."""

import contextlib
import dataclasses
import math
import re

import harness
import jax
import numpy as np
from jax.sharding import AxisType

from jaxconv.sweep.checks import Checks
from jaxconv.testing import ValidationReport, interpret_pallas

MODES = ("automatic", "explicit", "shard_map")
_EVEN = math.lcm(*range(1, 9))
_COLLECTIVE = r"= (\(.*?\)|\S+) (all-gather|all-to-all|all-reduce|collective-permute)(?:-start)?\("


def mesh(mode, shape=(2, 4), devices=None):
    types = (AxisType.Auto if mode == "automatic" else AxisType.Explicit,) * len(shape)
    devices = jax.devices("cpu")[: math.prod(shape)] if devices is None else devices
    return jax.sharding.Mesh(np.reshape(devices, shape), tuple("abc"[: len(shape)]), types)


def collectives(hlo):
    """Returns each collective's kind, and the size of the largest array that it gives a device."""
    return [
        (kind, max(math.prod(map(int, dims.split(","))) if dims else 1 for dims in shapes))
        for result, kind in re.findall(_COLLECTIVE, hlo)
        if (shapes := re.findall(r"\[([\d,]*)\]", result))
    ]


def conv_specs(problem, positions, channels=None):
    """Returns each array's spec, given mesh axes for batch and space, and for output channels."""
    rank, is_grouped = problem.spec().geometry.rank, problem.groups > 1
    positions = [*positions, *[None] * (rank + 1 - len(positions))]
    inputs = channels if is_grouped else None
    if problem.layout == "channels_last":
        x, y = ([*positions, each] for each in (inputs, channels))
        w = [*[None] * (rank + 1), channels]
    else:
        x, y = ([positions[0], each, *positions[1:]] for each in (inputs, channels))
        w = [None, channels] if problem.OP == "conv_transpose" and not is_grouped else [channels]
    named = {"x": x, "w": w, "bias": [channels], "gamma": [channels], "residual": y, "y": y}
    return {name: jax.P(*entries) for name, entries in named.items()}


@dataclasses.dataclass(eq=False)
class Sharded:
    """A case on a mesh. `specs` has a `PartitionSpec` for each array, and for the result "y"."""

    problem: object
    specs: dict
    mode: str
    shape: tuple = (2, 4)
    implementation: str = "xla"
    devices: object = None

    def __post_init__(self):
        self.mesh = mesh(self.mode, self.shape, self.devices)

    def _constrained(self, name, array):
        return jax.lax.with_sharding_constraint(
            array, jax.NamedSharding(self.mesh, self.specs[name])
        )

    def changes_in_shard_map(self):
        if not hasattr(self.problem, "groups"):
            return {}
        spec = self.problem.spec()
        y = [*self.specs["y"], *[None] * len(spec.out_shape)]
        _, *spatial, channels = (y[axis] for axis in spec.layout.data_axes(len(spec.out_shape)))
        parts = self.mesh.shape[channels] if self.problem.groups > 1 and channels else 1
        return {"axis_names": spatial, "groups": self.problem.groups // parts}

    def _in_shard_map(self, arrays):
        call = self.problem.function(self.implementation, **self.changes_in_shard_map())
        return jax.shard_map(
            lambda arrays: call(self.problem.prepared(arrays)),
            mesh=self.mesh,
            in_specs=({name: self.specs[name] for name in arrays},),
            out_specs=self.specs["y"],
        )(arrays)

    def forward(self, arrays):
        if self.mode == "shard_map":
            return self._in_shard_map(arrays)
        if self.mode == "automatic":  # Unlike an argument's, a constraint's shards may be uneven.
            arrays = {name: self._constrained(name, array) for name, array in arrays.items()}
        y = self.problem.function(self.implementation)(self.problem.prepared(arrays))
        return self._constrained("y", y) if self.mode == "automatic" else y

    def results(self, arrays, cotangent=None):
        """Returns the result "y", and with a cotangent the gradient of each array."""
        if cotangent is None:
            return {"y": self.forward(arrays)}
        y, backward = jax.vjp(self.forward, arrays)
        if self.mode == "explicit":
            cotangent = jax.sharding.reshard(cotangent, jax.typeof(y).sharding)
        return {"y": y} | backward(cotangent)[0]

    def _padded(self, name, array):
        """Returns the array padded to even shards. XLA gathers uneven ones by a sum, losing -0."""
        if self.mode != "automatic":
            return array
        counts = jax.NamedSharding(self.mesh, self.specs[name]).shard_shape((_EVEN,) * array.ndim)
        widths = [(0, -size % (_EVEN // n)) for size, n in zip(array.shape, counts, strict=True)]
        return self._constrained(name, jax.numpy.pad(array, widths))

    def _padded_results(self, *arguments):
        results = self.results(*arguments)
        self.shapes = {name: each.shape for name, each in results.items()}
        return {name: self._padded(name, each) for name, each in results.items()}

    def sharding(self, name, shape):
        """Returns an array's sharding: replicated, if its spec does not divide the shape."""
        sharding = jax.NamedSharding(self.mesh, self.specs[name])
        try:
            sharding.shard_shape(shape)
        except ValueError:
            return jax.NamedSharding(self.mesh, jax.P())
        return sharding

    def put(self, name, array):
        sharding = self.sharding(name, array.shape)
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

    def check(self, gather=np.asarray):
        """Returns a report, and leaves the function in `compiled`."""
        report = ValidationReport()
        problem, is_kernel = self.problem, self.implementation == "pallas"
        with (
            jax.enable_x64(problem.needs_x64),
            interpret_pallas() if is_kernel else contextlib.nullcontext(),
        ):
            checks = Checks(problem, *problem.patterns)
            arguments = [{name: self.put(name, array) for name, array in checks.arrays.items()}]
            expected, bounds = {}, None
            if "gradients" in problem.checks:
                cotangent, (expected, bounds) = checks.cotangent, checks.gradients
                arguments.append(self.put("y", cotangent))
            self.compiled = jax.jit(self._padded_results).lower(*arguments).compile()
            padded = jax.tree.map(gather, self.compiled(*arguments))
            results = {name: each[*map(slice, self.shapes[name])] for name, each in padded.items()}
            checks.judge.check_output(report, "y", results.pop("y"))
            for name in expected | results:
                bound = bounds[name] if bounds else None
                checks.judge.compare(report, name, results[name], expected[name], bound)
        return report


class TestCase(harness.TracingTestCase):
    def check_sharded(self, *arguments, **options):
        """Takes `Sharded`'s fields, and returns its `collectives`."""
        sharded = Sharded(*arguments, **options)
        report = sharded.check()
        self.assertTrue(report.ok, f"{sharded}\n{report}")
        return collectives(sharded.compiled.as_text())

    def assert_no_gather(self, found):
        self.assertEmpty([each for each in found if each[0] in ("all-gather", "all-to-all")])
