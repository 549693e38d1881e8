"""What a call asks of a GPU's or TPU's libraries, compiled or lowered with no device."""

import collections
import dataclasses
import functools
import math

import harness
import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized
from jax import lax

import jaxconv
from benchmarks import against_lax
from jaxconv.sweep import peers
from jaxconv.testing import hopper, library_calls

NATIVE = jaxconv.Numerics.preset("native")
# These shorten the compilation of elementwise kernels, and change no library call or buffer.
QUICKLY = {"xla_backend_optimization_level": 0, "xla_gpu_disable_gpuasm_optimizations": True}


LAYERS = against_lax.model_layers()
SMALL = harness.case(size=[20, 20], in_channels=32, out_channels=64, stride=2, dtype="bfloat16")


def with_gradients(function):
    def both(arrays, cotangent):
        y, pull_back = jax.vjp(function, arrays)
        return y, pull_back(cotangent)

    return both


def compiled(gpu, function, *shapes):
    """The library calls, and the temporary bytes."""
    program = hopper.lower_for(gpu, function, *shapes).compile(QUICKLY)
    return library_calls.in_hlo(program.as_text()), program.memory_analysis().temp_size_in_bytes


def lowered(platform, function, *shapes):
    program = jax.jit(function).trace(*shapes).lower(lowering_platforms=(platform,))
    return library_calls.in_hlo(program.as_text("hlo"))


def both_passes(layer, function):
    return with_gradients(function), layer.shapes(), layer.output_type()


def weight_gradients_run_forwards(calls, layer):
    """The forward convolutions whose window is the output's size, and not the kernel's."""
    kernel = max(layer.spec().geometry.w_shape[:-2])
    return [call for call in calls if "Forward" in call.kind and max(call.window) > kernel]


class CompileTest(harness.TestCase):
    def setUp(self):
        super().setUp()
        harness.require_compiler(self)

    @parameterized.named_parameters(
        (f"{name} on {gpu}", layer, gpu) for name, layer in LAYERS.items() for gpu in hopper.GPUS
    )
    @harness.sampled(60)
    def test_a_model_s_layer(self, layer, gpu):
        functions = peers.plain_lax(layer.spec()), layer.function(None, numerics=NATIVE)
        (plain, most), (preset, used) = (compiled(gpu, *both_passes(layer, f)) for f in functions)
        if layer.spec().is_transposed:  # There, only `lax` runs the weight gradient forwards.
            (slow,) = weight_gradients_run_forwards(plain, layer)
            better = dataclasses.replace(slow, kind="convBackwardFilter", window=(layer.kernel,))
            plain = sorted(better if call is slow else call for call in plain)
        self.assertLen(plain, 3)
        self.assertEqual(preset, plain)
        self.assertLessEqual(used, most + 2 * math.prod(layer.output_type().shape))

        default, _ = compiled(gpu, *both_passes(layer, layer.function(None)))
        self.assertEqual({call.precision for call in default}, {"default"})
        self.assertEmpty(weight_gradients_run_forwards(default, layer))

    @harness.exhaustive
    def test_those_checks_can_fail(self):
        layer = dataclasses.replace(SMALL, stride=1, dilation=2, dtype="float32")
        calls, _ = compiled("h100", *both_passes(layer, peers.plain_lax(layer.spec())))
        self.assertEqual({call.precision for call in calls}, {"highest"})
        self.assertLen(weight_gradients_run_forwards(calls, layer), 1)

    @parameterized.parameters(
        ({}, "Forward bf16, BackwardInput bf16, BackwardFilter bf16"),
        ({"bias": True}, "BiasActivationForward f32, BackwardInput bf16, BackwardFilter bf16"),
        (
            {"activation": "silu", "numerics": {"round_sum": "bfloat16", "cotangents": "bfloat16"}},
            "Forward bf16, BackwardInput bf16, BackwardFilter bf16",
        ),
        ({"activation": "silu"}, "Forward f32" + ", BackwardInput f32, BackwardFilter f32" * 3),
    )
    @harness.sampled(4)
    def test_half_precision_wherever_the_sum_is_rounded_to_it(self, changes, expected):
        layer = dataclasses.replace(SMALL, **changes)
        calls, _ = compiled("h100", *both_passes(layer, layer.function(None)))
        found = [f"{call.kind.removeprefix('conv')} {call.operand_types[0]}" for call in calls]
        self.assertCountEqual(found, expected.split(", "))

    @parameterized.parameters("bfloat16", "float32")
    @harness.sampled(2)
    def test_an_unchanged_model_costs_nothing(self, dtype):
        def model(arrays, conv=lax.conv_general_dilated):
            y = conv(arrays["x"], arrays["w"], (2, 2), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
            return jnp.maximum(y + arrays["bias"], 0).reshape(-1, 64) @ arrays["dense"]

        shapes = {"x": (2, 20, 20, 32), "w": (3, 3, 32, 64), "bias": (64,), "dense": (64, 16)}
        shapes = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}
        ours = functools.partial(model, conv=jaxconv.lax.conv_general_dilated)
        (plain, most), *others = (
            compiled("h100", with_gradients(f), shapes, jax.eval_shape(model, shapes))
            for f in (model, ours, jaxconv.with_numerics(model))
        )
        for calls, used in others:
            self.assertEqual(calls, plain)
            self.assertLessEqual(used, 1.01 * most)

    @parameterized.parameters("relu", "leaky_relu", "silu", "gelu_tanh")
    @harness.sampled(4)
    def test_xla_s_convolution_fusion_takes_the_epilogue(self, activation):
        layer = dataclasses.replace(SMALL, bias=True, residual=True, activation=activation)
        program = hopper.lower_for("h100", layer.function(None), layer.shapes())
        text = program.compile({"xla_gpu_experimental_enable_conv_fusion": True}).as_text()
        self.assertIn("conv_fprop_fusion", text)
        if jax.__version_info__ >= (0, 12):  # No float32 array is then written.
            self.assertNotIn(" f32[", text[text.index("ENTRY") :])


class LoweringTest(harness.TestCase):
    @parameterized.named_parameters(LAYERS.items())
    @harness.sampled(10)
    def test_a_model_s_layer_on_a_tpu(self, layer):
        functions = peers.plain_lax(layer.spec()), layer.function(None, numerics=NATIVE)
        plain, preset = (list(map(str, lowered("tpu", *both_passes(layer, f)))) for f in functions)
        self.assertEqual(preset, plain)
        default = lowered("tpu", *both_passes(layer, layer.function(None)))
        found = {(call.operand_types, call.precision) for call in default}
        self.assertEqual(found, {(("bf16", "bf16"), "default")})

    @parameterized.product(platform=["tpu", "rocm"], dtype=["bfloat16", "float16"])
    def test_half_precision_operands_get_float32_sums(self, platform, dtype):
        layer = dataclasses.replace(SMALL, bias=True, dtype=dtype)
        (call,) = lowered(platform, layer.function(None), layer.shapes())
        name = dtype.replace("float", "f")
        self.assertEqual((call.operand_types, call.result_type), ((name, name), "f32"))
        # At any lower precision, a TPU would round float16 to bfloat16.
        self.assertEqual(call.precision == "highest", (platform, dtype) == ("tpu", "float16"))

    @parameterized.parameters((2**17 - 1, False), (2**17, True))
    def test_no_int8_dot_is_long_enough_to_saturate(self, terms, is_split):
        shapes = (jax.ShapeDtypeStruct((rows, terms), "int8") for rows in (16, 8))
        program = jax.jit(functools.partial(jaxconv.contract, "ik,jk")).trace(*shapes)
        text = program.lower(lowering_platforms=("cuda",)).as_text()
        dots = collections.Counter(
            f"x{terms}xi8" in line for line in text.splitlines() if "dot_general" in line
        )
        self.assertEqual(list(dots), [not is_split])

    def test_explain_names_the_arithmetic_and_what_would_be_faster(self):
        layer = dataclasses.replace(SMALL, bias=True, activation="silu")
        default = str(layer.explain(None, platform="cuda"))
        for part in ("float32 sums, for which XLA widens them", "round_sum=", "cotangents="):
            self.assertIn(part, default)
        preset = layer.explain(None, platform="cuda", numerics=NATIVE)
        self.assertIn("the library rounds to bfloat16", preset.plan.arithmetic)
        self.assertEmpty(preset.faster)


if __name__ == "__main__":
    absltest.main()
