"""The Hopper kernel gives the bits of `accumulate="h100"`: interpreted, and on any Hopper GPU."""

import dataclasses
import itertools
from unittest import mock

import harness
import jax
from absl.testing import absltest, parameterized

from benchmarks import tile_configs
from benchmarks.tile_configs import layer
from jaxconv.check.problems import CausalProblem, TransposedProblem
from jaxconv.pallas import choice
from jaxconv.pallas.tiling import Tiling

SHAPES = {
    "three_axes": {"size": [2, 4, 5], "kernel": 2, "padding": 1, "in_channels": 40},
    "few_channels": {"size": [5, 6], "in_channels": 3, "dtype": "float16"},
    "wide_stride": {"size": [4, 30], "kernel": 2, "stride": [1, 5], "in_channels": 40},
    "rounded_and_strided": {
        "size": [4, 20],
        "kernel": [3, 1],
        "stride": [1, 4],
        "in_channels": 48,
        "dtype": "float32",
        "numerics": {"operands": "float16"},
    },
    "steps_of_16": {"size": [60], "stride": 6, "in_channels": 40},
    "steps_of_64": {"size": [20], "kernel": 2, "in_channels": 128, "out_channels": 64},
    "stream": {"kind": CausalProblem, "size": [5, 6], "kernel": [3, 1], "chunks": [2, 3]},
}


# Of the configs that differ only in their tiles' sizes, the smallest.
_BY_SIZE = sorted(tile_configs.every_config(), key=lambda c: -c.pixels * c.out_channels)
KINDS = list({(c.takes_turns, c.aliased, c.cluster, c.rows > 1): c for c in _BY_SIZE}.values())


def is_bitwise_equal(case, pattern="normal"):
    results = []
    for backend in harness.backends("pallas"):
        with backend:
            results.append(tile_configs.equals_the_mode(case, pattern))
    return all(results)


class KernelTest(harness.TestCase):
    @parameterized.parameters(*SHAPES)
    @harness.sampled(7)
    def test_gaussian_data(self, name):
        self.assertTrue(is_bitwise_equal(layer(**SHAPES[name])))

    @parameterized.parameters((config,) for config in KINDS)
    @harness.sampled(16)
    def test_each_kind_of_tile_config(self, config):
        with choice.forced_config(config):
            self.assertTrue(is_bitwise_equal(tile_configs.layer_for(config)))

    @parameterized.parameters("bfloat16", "float16")
    @harness.exhaustive
    def test_any_data(self, dtype):
        case = layer(size=[4, 9], kernel=[2, 1], in_channels=24, dtype=dtype)
        for pattern in ("cancelling", "subnormal", "random_bits", "special"):
            self.assertTrue(is_bitwise_equal(case, pattern), pattern)

    @harness.exhaustive
    def test_another_order_fails(self):
        with mock.patch.object(Tiling, "in_channels", 16):
            self.assertFalse(is_bitwise_equal(layer(size=[5, 5], kernel=[2, 1])))

    @harness.exhaustive
    def test_the_mode_runs_the_kernel_and_then_the_portable_epilogue(self):
        fields = {"bias": True, "residual": True, "norm": True, "activation": "silu"}
        case = layer({"accumulate": "h100"}, size=[4, 5], kernel=2, patterns=["normal"], **fields)
        self.check(case, "pallas")
        plan = harness.plan(case, "pallas", platform="cuda")
        self.assertIn("output: apply the epilogue to float32 sums", plan.extra_passes)
        lowered = (
            jax.jit(case.function("pallas"))
            .trace(case.shapes())
            .lower(lowering_platforms=("cuda",))
        )
        self.assertEqual(lowered.as_text().count("custom_call @mosaic_gpu"), 1)

    def test_other_units_and_orders_are_refused(self):
        case = layer({"accumulate": "h100"}, size=[9], dtype="float16")
        changes = {"accumulate": "a100"}, {"order": {"split_k": 2}}, {"accumulator": "float16"}
        others = (case.changed(**each) for each in (*changes, {"operands": "float8_e5m2"}))
        transposed = layer({"accumulate": "h100"}, kind=TransposedProblem, size=[9])
        self.assertTrue(harness.supports("pallas", case))
        for each in itertools.chain(
            others, [transposed, dataclasses.replace(case, dtype="float32")]
        ):
            self.assertFalse(harness.supports("pallas", each), each)


if __name__ == "__main__":
    absltest.main()
