"""`implementation="cpu"`: its results, which of their bits are fixed, and where it is chosen."""

import collections
import dataclasses
import re
import sys
from unittest import mock

import harness
import jax
import native
import numpy as np
from absl.testing import absltest, parameterized
from random_cases import random_cpu_case

import jaxconv
from jaxconv import Numerics
from jaxconv.check.problems import CausalProblem, TransposedProblem
from jaxconv.cpu import ffi, packing, runtime, schedule, tables
from jaxconv.cpu.codegen import host
from jaxconv.cpu.layer import Layer
from jaxconv.sweep import config
from jaxconv.testing import oracle

LAYERS = {
    "dense": {"in_channels": 70, "out_channels": 50, "norm": True, "activation": "silu"},
    "strided": {"in_channels": 3, "out_channels": 64, "stride": 2, "layout": "channels_first"},
    "few outputs": {"in_channels": 40, "out_channels": 3, "activation": "gelu"},
    "grouped": {"in_channels": 40, "out_channels": 20, "groups": 4, "norm": True},
    "narrow groups": {"in_channels": 40, "out_channels": 20, "groups": 10, "norm": True},
    "depthwise": {"in_channels": 40, "out_channels": 40, "groups": 40, "norm": True},
}


def forget_kernels():
    jax.clear_caches()
    runtime._registered.cache_clear()


@harness.needs_cpu_kernels
class ResultsTest(harness.TestCase):
    @parameterized.parameters(*range(100, 140))
    @harness.sampled(10)
    def test_random_layers(self, seed):
        self.check(random_cpu_case(seed), "cpu")

    @parameterized.parameters(*range(200, 212))
    @harness.sampled(8)
    def test_random_layers_within_a_workspace_limit(self, seed):
        problem = harness.tiled(random_cpu_case(seed), "cpu", share=seed % 3 / 4)
        self.check(problem, "cpu")
        if problem.OP != "causal_conv":  # A stream's chunks are joined outside the calls.
            self.assertLessEqual(harness.temporary_bytes(problem, "cpu"), problem.workspace_limit)

    @parameterized.parameters(
        {"out_dtype": "bfloat16", "rounding": "stochastic"},
        {"out_dtype": "float16", "rounding": "toward_zero", "round_sum": "tf32"},
        {"round_result": "float8_e4m3fn", "saturate": True, "operands": "float8_e5m2"},
        {"round_result": "float8_e5m2fnuz", "rounding": "stochastic", "operands": "xf32"},
    )
    @harness.sampled(2)
    def test_every_rounding_is_fused(self, **numerics):
        layout = "channels_first" if "operands" in numerics else "channels_last"
        problem = harness.case(size=[5, 21], out_channels=19, bias=True, layout=layout)
        self.check(
            dataclasses.replace(problem, numerics=numerics, checks=["forward", "fused"]), "cpu"
        )

    @parameterized.parameters("float16", "bfloat16")
    def test_every_half_precision_value_is_read_and_written(self, dtype):
        values = np.arange(2**16, dtype="uint16").view(jax.numpy.dtype(dtype)).reshape(1, -1, 1)
        expected = values.astype("float32")
        if dtype == "bfloat16":  # XLA's threads flush them.
            expected[np.abs(expected) < 2.0**-126] = 0
        y = jaxconv.conv(values, np.ones((1, 1, 1), dtype), implementation="cpu")
        with np.errstate(invalid="ignore"):
            self.assert_values(y, expected)

    def test_a_nan_survives_the_rounding_of_operands(self):
        x = np.ones((1, 1, 32), "float32")
        x.view("uint32")[0, 0, 3] = 0x7F800001  # In bfloat16, its top bits alone would be inf.
        w, numerics = np.ones((1, 32, 32), "float32"), Numerics(operands="bfloat16")
        self.assertTrue(np.isnan(jaxconv.conv(x, w, numerics=numerics, implementation="cpu")).all())

    @parameterized.parameters("silu", "gelu", "gelu_tanh")
    def test_smooth_activations_are_within_eight_ulps(self, activation):
        sizes = np.geomspace(1e-30, 1e30, 20_000)
        z = np.float32([*sizes, *-sizes, *np.linspace(-20, 20, 100_000), 0]).reshape(1, -1, 1)
        special, w = (
            np.float32([np.inf, -np.inf, np.nan]).reshape(1, -1, 1),
            np.ones((1, 1, 1), "f"),
        )
        y, others = (
            jaxconv.conv(x, w, activation=activation, implementation="cpu") for x in (z, special)
        )
        error = np.abs(np.float64(y) - oracle.conv(z, w, activation=activation))
        self.assertTrue((error <= 8 * 2.0**-23 * np.abs(z)).all())
        self.assert_values(others.ravel(), [np.inf, -0.0, np.nan])

    def test_frames_of_zeros_are_skipped_unless_a_weight_is_not_finite(self):
        x, w = np.ones((1, 3, 4, 48, 8), "float32"), np.ones((3, 1, 1, 8, 8), "float32")
        w[0, ..., 0, 0] = np.inf

        def first_frame():
            forget_kernels()
            return np.asarray(jaxconv.causal_conv(x, w, implementation="cpu")[0])[0, 0, ..., 0]

        self.addCleanup(forget_kernels)
        self.assertTrue(np.isnan(first_frame()).all())
        with mock.patch.object(packing, "is_finite", lambda *_: True):
            self.assertGreater((first_frame() == 8).mean(), 0.95)


@harness.needs_cpu_kernels
@harness.sampled(2)
class ReproducibilityTest(harness.TestCase):
    def results(self, problem, arrays, cotangent):
        gradients = problem.gradient_function("cpu")(arrays, cotangent)
        return {"y": problem.function("cpu")(arrays), "x": gradients["x"], "w": gradients["w"]}

    @harness.cross([*LAYERS.values(), {"kind": TransposedProblem, "stride": 2, "kernel": 4}])
    @harness.sampled(10)
    def test_bits_survive_the_vector_width_and_the_threads(self, **fields):
        problem = harness.case(batch=2, size=[33, 47], padding=1, bias=True, **fields)
        arrays, cotangent = problem.make_arrays("normal"), harness.normal(problem.spec().out_shape)
        expected = self.results(problem, arrays, cotangent)
        for machine, cores in zip(native.other_hosts(1), (1, 128, 3), strict=True):
            with host.forced_host(dataclasses.replace(machine, cores=cores)):
                for name, each in self.results(problem, arrays, cotangent).items():
                    self.assert_bitwise(each, expected[name])

    @parameterized.parameters(*LAYERS.values())
    def test_bits_survive_the_batch_size_and_the_workspace_limit(self, **fields):
        problem = harness.case(batch=3, size=[9, 13], padding=1, **fields)
        arrays = problem.make_arrays("normal")
        alone = harness.tiled(dataclasses.replace(problem, batch=1), "cpu", 0)
        item = arrays | {"x": arrays["x"][2:]}
        self.assert_bitwise(alone.function("cpu")(item), problem.function("cpu")(arrays)[2:])
        # The slopes of a norm and an activation are XLA's, whose bits may follow the shape.
        for each in (arrays, item):
            each.pop("gamma", None)
        problem, alone = (
            dataclasses.replace(p, norm=False, activation="none") for p in (problem, alone)
        )
        cotangent = harness.normal(problem.spec().out_shape)
        dx = self.results(problem, arrays, cotangent)["x"]
        self.assert_bitwise(self.results(alone, item, cotangent[2:])["x"], dx[2:])

    @parameterized.parameters(*LAYERS.values())
    def test_bits_survive_the_chunking_of_a_stream(self, **fields):
        options = {"size": [12, 7, 9], "chunks": [2, 6, 4], "checks": ["whole"]}
        self.check(harness.case(CausalProblem, **options, patterns=["normal"], **fields), "cpu")

    def test_gradients_outside_a_history_survive_the_chunking(self):
        whole = harness.case(CausalProblem, size=[12, 9], in_channels=70, out_channels=90)
        arrays, cotangent = whole.make_arrays("normal"), harness.normal(whole.spec().out_shape)
        expected, chunked = (
            np.delete(each.gradient_function("cpu")(arrays, cotangent)["x"], [3, 4], axis=1)
            for each in (whole, dataclasses.replace(whole, chunks=[5, 7]))
        )
        self.assert_bitwise(chunked, expected)

    def test_bits_survive_steps_of_one_frame(self):
        options = {"size": [24], "chunks": [1, 2, 21], "checks": ["forward", "whole"]}
        self.check(harness.case(CausalProblem, **options, in_channels=512, out_channels=96), "cpu")

    def test_another_order_would_be_seen(self):
        problem = harness.case(size=[33, 47], in_channels=70)
        y, other = (
            problem.function(name)(problem.make_arrays("normal")) for name in ("cpu", "xla")
        )
        self.assertFalse(np.array_equal(y, other))


@harness.needs_cpu_kernels
class ChoiceTest(harness.TestCase):
    x, w = np.ones((1, 9, 4), "float32"), np.ones((3, 4, 4), "float32")

    def assert_passed_over(self, reason, x=x, **options):
        explanation = jaxconv.explain(x, self.w, **options)
        self.assertEqual(explanation.implementation, "xla")
        self.assertRegex(explanation.why_not["cpu"], reason)

    def kernels(self, function, *arrays):
        return re.findall(r"jaxconv_cpu_\w+", jax.jit(function).lower(*arrays).as_text())

    def test_it_is_the_default_in_every_pass(self):
        self.assertEqual(jaxconv.explain(self.x, self.w).implementation, "cpu")
        loss = jax.value_and_grad(lambda x, w: jaxconv.conv(x, w).sum(), (0, 1))
        self.assertLen(set(self.kernels(loss, self.x, self.w)), 3)

    def test_equal_layers_share_a_kernel(self):
        def twice(x, w):
            return jaxconv.conv(jaxconv.conv(x, w, padding=1), w, padding="same")

        self.assertLen(set(self.kernels(twice, self.x, self.w)), 1)
        compiled = dict(runtime.handlers)
        forget_kernels()
        self.kernels(twice, self.x, self.w)
        self.assertEqual(runtime.handlers, compiled)

    def test_an_export_holds_no_kernel(self):
        self.assert_passed_over("being exported", for_export=True)
        gradient = jax.jit(jax.value_and_grad(lambda x, w: jaxconv.conv(x, w).sum(), 1))
        expected = gradient(self.x, self.w)
        exported = jax.export.export(gradient)(self.x, self.w)
        self.assertNotIn("jaxconv_cpu", exported.mlir_module())
        self.assert_values(exported.call(self.x, self.w)[1], expected[1])
        named = jax.jit(lambda x, w: jaxconv.conv(x, w, implementation="cpu"))
        with self.assertRaisesRegex(NotImplementedError, "'cpu' cannot run.*being exported"):
            jax.export.export(named)(self.x, self.w)

    def test_what_the_kernels_lack(self):
        self.assert_passed_over("for tpu", platform="tpu")
        loop, exact = (Numerics(accumulate=mode) for mode in ("sequential", "exact"))
        self.assert_passed_over("accumulate='sequential'", numerics=loop)
        self.assert_passed_over("takes no workspace_limit", numerics=exact, workspace_limit=2**30)
        self.assert_passed_over("not float8_e5m2", self.x.astype("float8_e5m2"))
        self.assert_passed_over("at most 16384", stride=2**15, op="conv_transpose")

    def another_machine(self, patch):
        self.enter_context(patch)
        host.detect.cache_clear()
        self.addCleanup(host.detect.cache_clear)

    def test_a_host_without_llvmlite(self):
        self.another_machine(mock.patch.dict(sys.modules, {"llvmlite.binding": None}))
        self.assert_passed_over("pip install llvmlite")
        self.assert_values(jaxconv.conv(self.x, self.w), np.full((1, 7, 4), 12))

    def test_a_host_without_fma(self):
        features = collections.defaultdict(bool, avx2=True)
        replies = {
            "get_host_cpu_features": lambda: features,
            "get_process_triple": lambda: "x86_64",
        }
        self.another_machine(mock.patch.multiple(host.llvm(), **replies))
        self.assert_passed_over("need AVX2 with FMA")

    def test_an_unknown_version_of_the_interface(self):
        with mock.patch.object(ffi, "version", lambda: (1, 0)):
            self.assert_passed_over("FFI version is 1.0")

    def test_no_work_is_spent_on_inserted_zeros(self):
        layer = Layer.of(config.load("inverse_stft")[1].spec())
        taps = tables.taps(schedule.for_forward(layer, host.detect()).blocking)
        by_phase = collections.Counter(tap.phase for tap in taps)
        self.assertEqual(list(by_phase.values()), [512 // 128] * 128)

    def test_large_layers_have_tasks_for_128_cores(self):
        machine = dataclasses.replace(host.detect(), cores=128)
        lines = ['dtype = "float32"', 'grid.numerics = [{}, { accumulate = "winograd" }]']
        for case in config.load("wan_cpu", defaults=lines):
            if case.flop_share > 10:
                layer = Layer.of(case.spec())
                for choose in (schedule.for_forward, schedule.for_weight_gradient):
                    self.assertGreaterEqual(choose(layer, machine).workers, 96, case.name)


if __name__ == "__main__":
    absltest.main()
