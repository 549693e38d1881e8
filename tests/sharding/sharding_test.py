"""Calls that are split over eight CPU devices, against the oracle."""

import dataclasses
import math

import harness
import jax
import meshes
import random_cases
from absl.testing import absltest, parameterized
from meshes import MODES, conv_specs

from jaxconv.check.problems import CausalProblem, RmsNormProblem, TransposedProblem
from jaxconv.spec.geometry import PADDING_MODES
from jaxconv.testing import hopper

P = jax.P
EXACT = {"accumulate": "exact"}
WITH_GRADIENTS = {"checks": ["forward", "gradients"], "patterns": ["normal"]}


def layer(kind=harness.ConvProblem, **fields):
    defaults = {"size": [32, 6], "batch": 2, "in_channels": 4, "padding": 1, "bias": True}
    return harness.case(kind, **defaults | WITH_GRADIENTS | fields)


def checked(problem, mode):
    """Returns the problem, with exact data where shard_map rounds a halo's gradient once more."""
    if mode == "shard_map" and problem.numerics.get("accumulate", "fast") != "fast":
        return dataclasses.replace(problem, patterns=["dyadic"])
    return problem


class HalosTest(meshes.TestCase):
    def assert_sends_only_halos(self, found, problem, rows):
        """Asserts no gathers, and no message over `rows` of x's or y's first spatial axis."""
        geometry = problem.spec().geometry
        row = max(math.prod(shape) // shape[1] for shape in (geometry.x_shape, geometry.y_shape))
        self.assert_no_gather(found)
        sent = [size for kind, size in found if kind == "collective-permute"]
        self.assertNotEmpty(sent)
        self.assertLessEqual(max(sent), rows * row)

    @parameterized.product(padding_mode=PADDING_MODES, mode=MODES, numerics=[{}, EXACT])
    @harness.sampled(6)
    def test_every_padding_mode(self, padding_mode, mode, numerics):
        fields = {"padding": [[3, 1], 1], "kernel": [5, 3], "numerics": numerics, "residual": True}
        problem = checked(layer(padding_mode=padding_mode, **fields), mode)
        found = self.check_sharded(problem, conv_specs(problem, ["a", "b"]), mode)
        self.assert_sends_only_halos(found, problem, rows=3)

    @parameterized.parameters(*PADDING_MODES)
    @harness.sampled(4)
    def test_exact_results_under_shard_map_on_any_data(self, padding_mode):
        fields = {"numerics": EXACT, "checks": ["forward"], "patterns": ["special"]}
        problem = layer(padding_mode=padding_mode, stride=[2, 1], **fields)
        self.check_sharded(problem, conv_specs(problem, [None, "b", "a"]), "shard_map")

    @parameterized.product(
        implementation=harness.ALL_BUT_PALLAS, mode=MODES, is_tiled=[False, True]
    )
    @harness.sampled(12)
    def test_implementations_and_tiles(self, implementation, mode, is_tiled):
        problem = layer(size=[32, 6, 5], batch=1, dtype="bfloat16", activation="silu")
        if is_tiled:
            shard = dataclasses.replace(problem, size=[6, 6, 5], padding=[0, 1, 1])
            limit = harness.tiled(shard, implementation, 0.1).workspace_limit
            problem = dataclasses.replace(problem, workspace_limit=limit)
        specs = conv_specs(problem, [None, "a"])
        found = self.check_sharded(problem, specs, mode, (8,), implementation)
        self.assert_sends_only_halos(found, problem, rows=1)

    @harness.cross(
        [
            {"stride": [2, 1], "kernel": [4, 3], "padding_mode": "reflect"},
            {
                "dilation": [5, 1],
                "padding": "same",
                "padding_mode": "circular",
            },  # Past a neighbour.
            {"padding": "causal", "padding_mode": "replicate", "layout": "channels_first"},
            {"padding": [[-3, 1], 1], "size": [36, 6]},
            {"kind": TransposedProblem, "stride": 2, "kernel": 4, "size": [16, 3]},
            {"norm": {"eps": 1e-5}, "activation": "silu", "dtype": "float64"},
        ],
        mode=MODES,
    )
    @harness.sampled(6)
    def test_geometries(self, mode, **fields):
        problem = layer(**fields)
        found = self.check_sharded(problem, conv_specs(problem, [None, "b"]), mode)
        self.assert_no_gather(found)

    @parameterized.parameters(*PADDING_MODES)
    @harness.exhaustive
    def test_automatic_axes_need_not_divide(self, padding_mode):
        problem = layer(size=[13, 5], batch=3, padding=2, padding_mode=padding_mode, numerics=EXACT)
        self.check_sharded(problem, conv_specs(problem, ["a", "b"]), "automatic")

    def test_a_gather_fails_the_check(self):
        problem = layer(checks=["forward"])
        specs = conv_specs(problem, [None, "b"]) | {"y": P()}
        with self.assertRaisesRegex(AssertionError, "all-gather"):
            self.assert_sends_only_halos(
                self.check_sharded(problem, specs, "automatic"), problem, 1
            )

    def test_shards_that_pad_themselves_fail_the_check(self):
        class Unaware(meshes.Sharded):
            def changes_in_shard_map(self):
                return {}

        problem = layer(checks=["forward"])
        self.assertFalse(Unaware(problem, conv_specs(problem, [None, "b"]), "shard_map").check().ok)


class BatchAndChannelsTest(meshes.TestCase):
    @harness.cross(
        [
            {"implementation": "reference", "layout": "channels_first"},
            {"implementation": "im2col"},
            {"implementation": "xla", "groups": 4, "in_channels": 8},
            {"implementation": "xla", "kind": TransposedProblem, "stride": 2},
            {"implementation": "xla", "numerics": EXACT, "patterns": ["cancelling"]},
            {"implementation": "xla", "dtype": "int8", "checks": ["forward"], "bias": False},
        ],
        mode=MODES,
    )
    @harness.sampled(12)
    def test_nothing_is_gathered(self, mode, implementation, **fields):
        problem = layer(size=[5, 4], **fields)
        specs = conv_specs(problem, ["a"], channels="b")
        found = self.check_sharded(problem, specs, mode, implementation=implementation)
        self.assertContainsSubset([kind for kind, _ in found], ["all-reduce"])

    @harness.cross(
        [
            {"numerics": {"accumulate": "sequential"}},
            {"norm": {"eps": 1e-5}},
            {"numerics": {"rounding": "stochastic", "out_dtype": "bfloat16"} | EXACT},
        ],
        mode=MODES[:2],
    )
    @harness.exhaustive
    def test_options_that_need_whole_axes_or_global_indices(self, mode, **fields):
        problem = layer(size=[8, 3], **fields)
        self.check_sharded(problem, conv_specs(problem, [None, "b"], channels="a"), mode)

    @parameterized.parameters(*MODES[:2])
    @harness.exhaustive
    def test_input_channels_are_gathered(self, mode):
        problem = layer(size=[5], numerics=EXACT, activation="relu")
        specs = conv_specs(problem, ["a"]) | {"x": P("a", None, "b"), "w": P(None, "b")}
        self.check_sharded(problem, specs, mode)


class OtherOpsTest(meshes.TestCase):
    @parameterized.parameters(*MODES)
    @harness.sampled(3)
    def test_streams(self, mode):
        problem = layer(CausalProblem, size=[4, 16], chunks=[1, 3], padding_mode="replicate")
        found = self.check_sharded(problem, conv_specs(problem, ["a", None, "b"]), mode)
        self.assert_no_gather(found)

    @parameterized.product(mode=MODES, implementation=["reference", "xla"])
    @harness.sampled(3)
    def test_rms_norm(self, mode, implementation):
        problem = RmsNormProblem(name="test", batch=2, size=[8], channels=24, **WITH_GRADIENTS)
        specs = {"x": P("a", "b"), "gamma": P(), "y": P("a", "b")}
        found = self.check_sharded(problem, specs, mode, implementation=implementation)
        self.assertContainsSubset([kind for kind, _ in found], ["all-reduce"])

    @harness.cross(
        [
            {"a": P("a"), "b": P(None, "b"), "y": P("a", "b")},
            {"a": P("a", "b"), "b": P("b"), "y": P("a")},
        ],
        mode=MODES[:2],
        numerics=[{}, EXACT],
    )
    @harness.sampled(8)
    def test_contract(self, mode, numerics, **specs):
        problem = harness.contraction(
            "ik,kj->ij", [6, 16], [16, 8], numerics=numerics, **WITH_GRADIENTS
        )
        found = self.check_sharded(problem, specs, mode)
        self.assert_no_gather(found)

    @harness.exhaustive
    def test_a_sampled_contraction(self):
        problem = harness.contraction("ik,kj->ij", [6, 16], [16, 8], every=5, **WITH_GRADIENTS)
        self.check_sharded(problem, {"a": P("a"), "b": P(None, "b"), "y": P()}, "automatic")


class KernelTest(meshes.TestCase):
    is_optimised = True

    @parameterized.parameters(*MODES)
    @harness.sampled(3)
    def test_interpreted_convolution(self, mode):
        problem = layer(size=[4, 5], batch=1, in_channels=8, dtype="bfloat16", patterns=["dyadic"])
        self.check_sharded(problem, conv_specs(problem, [None, "a"]), mode, (2,), "pallas")

    @parameterized.parameters(*MODES)
    @harness.sampled(3)
    def test_interpreted_norm(self, mode):
        problem = RmsNormProblem(name="test", batch=2, size=[3], channels=24, **WITH_GRADIENTS)
        self.check_sharded(problem, {"x": P("a"), "gamma": P(), "y": P("a")}, mode, (2,), "pallas")

    @parameterized.parameters(*MODES)
    @harness.exhaustive
    def test_it_compiles_for_four_gpus_with_no_gather(self, mode):
        harness.require_compiler(self)
        # A kernel is assembled once in a process, so each mode has a size of its own.
        sizes = {
            "size": [2, 32, 64 + 16 * MODES.index(mode)],
            "in_channels": 64,
            "out_channels": 64,
        }
        problem = layer(batch=1, dtype="bfloat16", **sizes)
        specs = conv_specs(problem, [None, None, "a"])
        sharded = meshes.Sharded(problem, specs, mode, (4,), "pallas", hopper.devices(4))
        *arrays, (_, cotangent) = (
            (name, each.update(sharding=sharded.sharding(name, each.shape)))
            for name, each in (problem.shapes() | {"y": problem.output_type()}).items()
        )
        built = hopper.compile_for_hopper(sharded.results, dict(arrays), cotangent, are_placed=True)
        self.assertEqual((built.kernels, built.spilled_bytes), (3, 0))
        kinds = {kind for kind, _ in meshes.collectives(built.hlo)}
        self.assertEqual(kinds, {"collective-permute", "all-reduce"})


class RandomTest(meshes.TestCase):
    is_optimised = True

    @parameterized.parameters(*range(8))
    @harness.sampled(8)
    def test_random_splits(self, seed):
        problem, shape, positions, channels = random_cases.random_sharded_case(seed)
        self.check_sharded(problem, conv_specs(problem, positions, channels), "automatic", shape)


if __name__ == "__main__":
    absltest.main()
