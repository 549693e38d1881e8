"""Hopper kernels: interpreted, lowered for CUDA, compiled for sm_90a and, with a GPU, run."""

import dataclasses
import functools
import re
import threading
from unittest import mock

import harness
import jax
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental.pallas import mosaic_gpu as plgpu

import jaxconv
from jaxconv.check.problems import CausalProblem, RmsNormProblem, TransposedProblem
from jaxconv.dispatch.implementations import IMPLEMENTATIONS
from jaxconv.jax_internals import Private
from jaxconv.pallas import choice, cost, tiling
from jaxconv.pallas import hopper as limits
from jaxconv.pallas.norm_config import WIDEST_NORM_ROW
from jaxconv.spec.target import Target
from jaxconv.sweep import config
from jaxconv.sweep.checks import Checks
from jaxconv.testing import ValidationReport, hopper, interpret_pallas, interpreter

WAN = config.load("wan_full")
OVER_BUDGET = next(case for case in config.load("half_conv3d") if case.workspace_limit)
# Each takes another path through the kernel's copies.
SHAPES = {
    "wan_channels": {
        "size": [1, 8, 16],
        "in_channels": 96,
        "out_channels": 96,
        "padding": "causal",
    },
    "tails": {
        "size": [9, 19],
        "in_channels": 72,
        "out_channels": 136,
        "padding": 1,
        "residual": True,
    },
    "three_channels": {"size": [6, 6], "in_channels": 3, "out_channels": 3, "bias": True},
    "odd_extent_with_stride": {"size": [9, 21], "stride": [2, 3], "padding": 1},
    "wide_stride": {"size": [100], "stride": 11, "padding": 2, "activation": "leaky_relu"},
    "long_rows": {"size": [530], "stride": 4, "dilation": 5, "padding": "same", "batch": 2},
    "axes_of_size_one": {"size": [1, 1, 1], "stride": [1, 2, 9], "kernel": [2, 2, 2], "padding": 1},
    "rows_that_overhang": {"size": [2, 5, 16], "kernel": 1, "out_channels": 32},
    "truncates_and_saturates": {
        "size": [20],
        "numerics": {
            "round_sum": "float8_e4m3fn",
            "round_result": "float8_e5m2",
            "rounding": "toward_zero",
            "saturate": True,
        },
    },
    "rounds_its_input": {
        "size": [2, 4, 9],
        "kernel": [3, 1, 2],
        "dtype": "float32",
        "weight_dtype": "float16",
        "padding": [[1, 1], 0, 1],
        "padding_mode": ["replicate", "zeros", "zeros"],
        "bias": "float32",
        "numerics": {"preset": "ggml_cudnn", "round_result": "bfloat16"},
    },
}


# The decoder's three widths, at the size of a chunk of 480x832 video.
BLOCKS = {96: [4, 480, 832], 192: [4, 240, 416], 384: [2, 120, 208]}
WAN_NORM = {"eps": 1e-12, "clamp": True}


def block_case(channels):
    fields = {"in_channels": channels, "out_channels": channels, "dtype": "bfloat16", "bias": True}
    fields |= {"residual": True, "norm": WAN_NORM, "activation": "silu"}
    return harness.case(CausalProblem, size=BLOCKS[channels], **fields)


def with_history(case):
    """Returns the shapes of a chunk in the middle of a stream."""
    shapes = case.shapes()
    start = functools.partial(jaxconv.initial_history, **case.options)
    return shapes | {"history": jax.eval_shape(start, shapes["x"], shapes["w"])}


def norm_case(channels, **fields):
    defaults = {"name": "test", "size": [4, 60, 104], "dtype": "bfloat16", "activation": "silu"}
    return RmsNormProblem(channels=channels, **defaults | fields)


def shape_case(name):
    return harness.case(**{"dtype": "bfloat16"} | SHAPES[name])


def lowered_text(function, *shapes):
    return jax.jit(function).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()


def lower_for_cuda(case):
    return lowered_text(case.function("pallas"), case.shapes())


def array_operations(text):
    """Returns the StableHLO operations that would touch an array."""
    ignored = {"constant", "optimization_barrier", "reshape", "broadcast_in_dim", "return"}
    return [name for name in re.findall(r"stablehlo\.(\w+)", text) if name not in ignored]


class RunTest(harness.TestCase):
    """Runs kernels in the interpreter, which raises on a race, and on any Hopper GPU present."""

    @parameterized.parameters(*SHAPES)
    @harness.sampled(4)
    def test_bitwise_equal_to_the_reference(self, name):
        case = shape_case(name)
        arrays = case.make_arrays("dyadic")
        with jax.default_device(harness.devices()[0]):
            expected = np.asarray(case.function("reference")(arrays))
        for backend in harness.backends("pallas"):
            with backend:
                actual = np.asarray(case.function("pallas")(arrays))
            zero = np.zeros((), expected.dtype)  # The sign of a zero sum is left open.
            self.assert_bitwise(actual + zero, expected + zero)

    @parameterized.named_parameters((case.name, case) for case in WAN)
    def test_full_size_wan_layer_on_hardware(self, case):
        self.require_hopper()
        arrays = jax.device_put(case.make_arrays("dyadic"))
        y, expected = (case.function(name)(arrays) for name in ("pallas", "im2col"))
        self.assertTrue(bool((y == expected).all() & (y != 0).any()))

    @parameterized.parameters(*BLOCKS)
    def test_full_size_wan_block_and_norm_on_hardware(self, channels):
        self.require_hopper()
        block = dataclasses.replace(block_case(channels), samples=256, checks=["prenorm", "whole"])
        block = dataclasses.replace(block, chunks=[1, BLOCKS[channels][0] - 1])
        report = ValidationReport()
        for case in (block, norm_case(channels), norm_case(8 * channels, size=[60, 104])):
            Checks(case, "dyadic").run("pallas", report)
        report.raise_if_failed()

    def require_hopper(self):
        if not harness.has_hopper():
            self.skipTest("needs a Hopper GPU")

    @parameterized.parameters((32, [70]), (384, [65]), (392, [9]), (2056, [3]))
    @harness.sampled(2)
    def test_norm_with_a_partial_last_block(self, channels, size):
        self.check(norm_case(channels, size=size, patterns=["normal"]), "pallas")


class InterpreterTest(harness.TestCase):
    def test_a_missing_fence_is_reported_as_a_race(self):
        case = shape_case("three_channels")
        call, arrays = case.function("pallas"), case.make_arrays("dyadic")
        with jax.default_device(harness.devices()[0]):
            with (
                mock.patch.object(plgpu, "commit_smem", lambda: None),
                self.assertRaisesRegex(jax.errors.JaxRuntimeError, "data race|RACE DETECTED"),
                interpret_pallas(),
            ):
                call(arrays).block_until_ready()
            jax.clear_caches()
            with interpret_pallas():  # The failure must not spoil later calls.
                self.assert_values(call(arrays), case.function("xla")(arrays))

    def test_the_negative_start_patch_is_still_needed(self):
        """When this fails on the oldest supported JAX, delete `_fill_below_zero`."""
        case = harness.case(size=[200], padding=1, dtype="bfloat16")
        arrays = case.make_arrays("dyadic")
        with jax.default_device(harness.devices()[0]), interpret_pallas():
            with mock.patch.object(interpreter, "_fill_below_zero", lambda read: read):
                unpatched = np.asarray(case.function("pallas")(arrays))
            self.assertTrue((unpatched != case.function("xla")(arrays)).any())

    def test_a_function_traced_inside_the_context_is_not_reused_outside(self):
        x, w = harness.dyadic((1, 4, 8)), harness.dyadic((1, 8, 8))
        call = jax.jit(functools.partial(jaxconv.conv, implementation="pallas"))
        with jax.default_device(harness.devices()[0]):
            with interpret_pallas():
                call(x, w)
            with self.assertRaisesRegex(
                NotImplementedError, "needs a Hopper GPU.*interpret_pallas"
            ):
                call(x, w)


class PatchesTest(harness.TestCase):
    """JAX's interpreter is patched while a kernel runs, and at no other time."""

    PATCHED = ("READ_BUFFER", "END_KERNEL", "FAIL_KERNEL", "RUN_WARPGROUP", "INTERPRETER_NUMPY")
    # Without the patches, this call's padding is wrong.
    conv = staticmethod(functools.partial(jaxconv.conv, padding=1, implementation="pallas"))

    def setUp(self):
        super().setUp()
        self.enter_context(jax.default_device(harness.devices()[0]))
        self.x, self.w = harness.dyadic((1, 200, 8)), harness.dyadic((3, 8, 8))
        self.expected = self.conv(self.x, self.w, implementation="xla")

    def patched(self):
        """Returns the names whose objects are not the ones that JAX defined."""

        def is_original(value):
            return value is np or getattr(value, "__module__", "").startswith("jax.")

        return [name for name in self.PATCHED if not is_original(Private[name].get())]

    def assert_originals(self, before):
        self.assertEmpty(self.patched())
        for name, original in zip(self.PATCHED, before, strict=True):
            self.assertIs(Private[name].get(), original)

    def originals(self):
        return [Private[name].get() for name in self.PATCHED]

    def test_nested_contexts(self):
        before, during, multiply = self.originals(), set(), interpreter._wgmma

        def spy(*arguments, **options):
            during.update(self.patched())
            return multiply(*arguments, **options)

        with mock.patch.object(interpreter, "_wgmma", spy), interpret_pallas():
            with interpret_pallas():
                inner = self.conv(self.x, self.w)
            outer = self.conv(self.x, self.w)
        self.assert_originals(before)
        self.assertCountEqual(during, self.PATCHED)
        self.assert_values([inner, outer], [self.expected] * 2)

    def test_an_exception_just_after_a_kernel_is_dispatched(self):
        before = self.originals()
        with self.assertRaises(ZeroDivisionError), interpret_pallas():
            y = self.conv(self.x, self.w)
            raise ZeroDivisionError
        self.assert_originals(before)
        self.assert_values(y, self.expected)

    def test_a_kernel_that_fails(self):
        before = self.originals()
        with (
            mock.patch.object(interpreter, "_wgmma", side_effect=ValueError("planted")),
            self.assertRaisesRegex(jax.errors.JaxRuntimeError, "planted"),
            interpret_pallas(),
        ):
            self.conv(self.x, self.w)
        self.assert_originals(before)
        with interpret_pallas():
            self.assert_values(self.conv(self.x, self.w), self.expected)

    def test_a_kernel_that_fails_after_the_context(self):
        before = self.originals()
        with interpret_pallas():
            compiled = jax.jit(self.conv).lower(self.x, self.w).compile()
        with (
            mock.patch.object(interpreter, "_wgmma", side_effect=ValueError("planted")),
            self.assertRaisesRegex(jax.errors.JaxRuntimeError, "planted"),
        ):
            compiled(self.x, self.w).block_until_ready()
        Private.CLEAR_EFFECT_TOKENS.get()()
        self.assert_originals(before)

    def test_a_context_that_ends_while_another_thread_runs_a_kernel(self):
        before, multiply, results = self.originals(), interpreter._wgmma, []
        started, resume = threading.Event(), threading.Event()

        def paused(*arguments, **options):
            started.set()
            resume.wait(60)
            return multiply(*arguments, **options)

        def work():
            with jax.default_device(harness.devices()[0]), interpret_pallas():
                results.append(self.conv(self.x, self.w))

        thread = threading.Thread(target=work)
        with mock.patch.object(interpreter, "_wgmma", paused):
            with interpret_pallas():
                thread.start()
                self.assertTrue(started.wait(120))
            during = self.patched()
            resume.set()
            thread.join()
        self.assertCountEqual(during, self.PATCHED)
        self.assert_originals(before)
        self.assert_values(results[0], self.expected)

    def test_a_function_compiled_inside_the_context_runs_after_it(self):
        before = self.originals()
        with interpret_pallas():
            compiled = jax.jit(self.conv).lower(self.x, self.w).compile()
        self.assert_values(compiled(self.x, self.w), self.expected)
        jax.effects_barrier()
        self.assert_originals(before)

    def test_a_pullback_of_nested_checkpoints_runs_after_the_context(self):
        """This is why `jax.checkpoint` goes on accepting the interpreter's effects."""

        def pullback(implementation):
            conv = functools.partial(self.conv, w=self.w, implementation=implementation)
            return jax.vjp(jax.checkpoint(lambda x: abs(jax.checkpoint(conv)(x))), self.x)[1]

        with interpret_pallas():
            interpreted = pullback("pallas")
        self.assert_values(interpreted(self.x)[0], pullback("xla")(self.x)[0])
        jax.effects_barrier()
        self.assertEmpty(self.patched())


class LowerTest(harness.TestCase):
    """Lowers for CUDA, on any host."""

    def setUp(self):
        super().setUp()
        if getattr(jax.devices()[0], "compute_capability", "9.0") != "9.0":
            self.skipTest("lowering for CUDA means this host's GPU, which is not a Hopper")

    @parameterized.product(dtype=["float16", "float32"], mode=["zeros", "replicate"])
    @harness.sampled(2)
    def test_the_whole_call_is_one_kernel(self, dtype, mode):
        case = dataclasses.replace(
            OVER_BUDGET,
            dtype=dtype,
            padding_mode=[mode, "zeros", "zeros"],
            layout="channels_last",
            size=[9, 31, 33],
            stride=[1, 2, 2],
            residual=True,
            activation="silu",
        )
        text = lower_for_cuda(case)
        self.assertEqual(array_operations(text), ["custom_call"])
        self.assertIn("mosaic_gpu", text)
        self.assertEmpty(harness.plan(case, "pallas", platform="cuda").extra_passes)

    @parameterized.parameters(*BLOCKS)
    @harness.sampled(3)
    def test_a_wan_residual_block_is_two_kernels(self, channels):
        def block(arrays):
            norm = jaxconv.Norm(arrays["gamma"], **WAN_NORM)
            conv = functools.partial(
                jaxconv.causal_conv,
                w=arrays["w"],
                bias=arrays["bias"],
                history=arrays["history"],
                norm=norm,
                activation="silu",
                implementation="pallas",
            )
            hidden, history = conv(arrays["x"])
            return history, conv(hidden, residual=arrays["residual"], return_prenorm=True)

        text = lowered_text(block, with_history(block_case(channels)))
        for_histories = ("slice", "bitcast_convert")
        others = [name for name in array_operations(text) if name not in for_histories]
        self.assertEqual(others, ["custom_call"] * 2)

    @parameterized.parameters(128, 512)
    def test_a_norm_and_a_pointwise_conv_are_two_kernels(self, channels):
        def both(arrays, w):
            y = norm.function("pallas")(arrays)
            numerics = jaxconv.Numerics.preset("ggml_cudnn")
            return jaxconv.conv(y, w, numerics=numerics, implementation="pallas")

        norm = norm_case(channels, size=[2, 3, 17], dtype="float32", out_dtype="float16")
        w = jax.ShapeDtypeStruct((1, 1, 1, channels, 64), "float16")
        self.assertEqual(
            array_operations(lowered_text(both, norm.shapes(), w)), ["custom_call"] * 2
        )

    def test_explain_reports_the_extra_passes(self):
        case = dataclasses.replace(
            shape_case("three_channels"), padding=1, padding_mode="reflect", layout="channels_first"
        )
        self.assertContainsSubset(
            ["pad", "transpose", "slice"], array_operations(lower_for_cuda(case))
        )
        self.assertEqual(
            harness.plan(case, "pallas", platform="cuda").extra_passes,
            (
                "x: transpose, write out padding, pad to 8 channels",
                "w: transpose, pad channels",
                "bias: pad channels",
                "output: drop padded channels, transpose",
            ),
        )
        with self.assertRaisesRegex(ValueError, "workspace_limit=1000 .*x: transpose"):
            lower_for_cuda(dataclasses.replace(case, workspace_limit=1000))

    @parameterized.parameters(*harness.PURE_JAX, None)
    def test_the_other_implementations_lower_with_gradients_and_no_kernel(self, implementation):
        gradient = jax.grad(lambda arrays: WAN[-2].function(implementation)(arrays).sum())
        lowered = jax.jit(gradient).trace(WAN[-2].shapes()).lower(lowering_platforms=("cuda",))
        self.assertNotIn("mosaic_gpu", lowered.as_text())

    def test_strided_and_dilated_layers_avoid_cudnn(self):
        case = harness.case(size=[16], stride=2, dilation=2, padding="same", dtype="bfloat16")
        traced = jax.jit(case.function(None)).trace(case.shapes())
        self.assertNotIn(
            "convolution", array_operations(traced.lower(lowering_platforms=("cuda",)).as_text())
        )

    def test_other_gpus_are_refused(self):
        ampere = Target("cuda", compute_capability="8.0")
        self.assertRegex(
            IMPLEMENTATIONS["pallas"].why_unsupported(WAN[0].spec(), ampere), "Hopper.* 8.0"
        )


class CompileTest(harness.TestCase):
    """Compiles for sm_90a, with no GPU."""

    def setUp(self):
        super().setUp()
        harness.require_compiler(self)

    def assemble(self, function, shapes):
        assembly = hopper.compile_for_hopper(function, shapes)
        self.assertContainsSubset({"UTMALDG", "UTMASTG"}, assembly.opcodes)
        self.assertNotIn("UBLKCP", assembly.opcodes)  # A flat copy, which nothing clips.
        self.assertFalse(assembly.serialised)
        return assembly

    def compile(self, case):
        assembly = self.assemble(case.function("pallas"), case.shapes())
        self.assertIn("HGMMA", assembly.opcodes)
        limit = harness.plan(case, "pallas", platform="cuda").workspace_bytes
        self.assertLessEqual(assembly.temporary_bytes, limit)
        return assembly

    @parameterized.named_parameters(
        [(case.name, case) for case in WAN]
        + [(f"{c.name} fused", c) for c in config.load("wan_fused") if 0 < (c.flop_share or 0) < 10]
        + [("over budget", dataclasses.replace(OVER_BUDGET, layout="channels_last"))]
    )
    @harness.sampled(14)
    def test_no_spills(self, case):
        self.assertEqual(self.compile(case).spilled_bytes, 0)

    @parameterized.parameters(*SHAPES)
    @harness.sampled(6)
    def test_each_path_compiles(self, name):
        """The launch must have all the registers, or the consumers would wait for them for ever."""
        shared = limits.CONSUMERS * limits.CONSUMER_REGISTERS + limits.PRODUCER_REGISTERS
        assembly = self.compile(dataclasses.replace(shape_case(name), batch=3))
        self.assertEqual(assembly.registers * (limits.CONSUMERS + 1), shared)

    @parameterized.product(channels=list(BLOCKS), has_residual=[False, True])
    @harness.exhaustive
    def test_both_convs_of_a_wan_block(self, channels, has_residual):
        case = dataclasses.replace(block_case(channels), residual=has_residual)
        function = case.function("pallas", return_prenorm=has_residual)
        assembly = self.assemble(function, with_history(case))
        self.assertIn("HGMMA", assembly.opcodes)
        self.assertEqual((assembly.spilled_bytes, assembly.temporary_bytes > 1024), (0, False))

    @parameterized.parameters(([6, 40],), ([300],))
    @harness.sampled(2)
    def test_a_history_in_fewer_dimensions(self, size):
        case = harness.case(CausalProblem, size=size, dtype="float16", norm=True)
        self.assertEqual(
            self.assemble(case.function("pallas"), with_history(case)).spilled_bytes, 0
        )

    def test_a_transposed_layer(self):
        fields = {"in_channels": 128, "out_channels": 64, "kernel": 4, "stride": 2, "padding": 1}
        case = harness.case(TransposedProblem, size=[16384], dtype="bfloat16", bias=True, **fields)
        self.assertEqual(self.compile(case).spilled_bytes, 0)

    @parameterized.parameters(
        *((channels, "bfloat16") for channels in (3, 32, 96, 192, 513)),
        *((channels, "float32") for channels in (384, 2048, WIDEST_NORM_ROW)),
    )
    @harness.sampled(4)
    def test_norm(self, channels, dtype):
        case = norm_case(channels, dtype=dtype)
        self.assertEqual(self.assemble(case.function("pallas"), case.shapes()).spilled_bytes, 0)

    def test_spills_are_detected(self):
        too_large = tiling.TileConfig(16, 16, 128, takes_turns=True, aliased=True, cluster=1)
        case = harness.case(size=[32, 32], in_channels=64, out_channels=128, dtype="float16")
        self.addCleanup(cost.ranked.cache_clear)
        with (
            mock.patch.object(limits, "MOST_ACCUMULATOR_REGISTERS", 256),
            choice.forced_config(too_large),
        ):
            assembly = hopper.compile_for_hopper(case.function("pallas"), case.shapes())
        self.assertGreater(assembly.spilled_bytes, 0)
        self.assertTrue(assembly.serialised)


if __name__ == "__main__":
    absltest.main()
