"""Convolutions and contractions of `Quantized` operands, and recipes in `Numerics`."""

import fractions
import functools
import pathlib

import harness
import jax
import jax.numpy as jnp
import native
import numpy as np
import quantized_cases
from absl.testing import absltest, parameterized

import jaxconv
from benchmarks import qlinear_conv
from jaxconv import Numerics, Quantized, Recipe, quantize
from jaxconv.cpu.codegen import host
from jaxconv.testing import oracle

X, W = harness.normal((2, 12, 40)), harness.normal((3, 40, 6), seed=1, scale=0.1)
BIAS, EXACT = harness.normal((6,), seed=2), Numerics(accumulate="exact")
RECORDING = pathlib.Path(__file__).parents[1] / "fixtures/onnxruntime_qlinear.npz"


@functools.cache
def in_int8():
    """Returns x with a zero point, and w with a scale for each output channel."""
    return oracle.quantize(X + 1, "uint8"), oracle.quantize(W, "int8", axis=-1)


def frames(q, start, stop):
    return Quantized(q.values[:, start:stop], q.scale, q.zero_point)


class SumsTest(harness.TestCase):
    @parameterized.parameters(range(36))
    @harness.sampled(9)
    @harness.needs_cpu_kernels
    def test_the_integer_kernel_on_each_kind_of_cpu(self, seed):
        machine = native.other_hosts(cores=1 + seed % 4)[seed % 3]
        with host.forced_host(machine):
            self.check(quantized_cases.integer_layer(seed), "cpu")

    @parameterized.parameters(range(16))
    @harness.sampled(8)
    def test_random_problems(self, seed):
        self.check(quantized_cases.any_problem(seed))
        self.check(quantized_cases.integer_layer(seed))

    @parameterized.parameters(range(24))
    @harness.sampled(8)
    def test_equal_to_onnxruntime(self, seed):
        """`python -m benchmarks.qlinear_conv PYTHON 24 FILE` made the recording."""
        layer = qlinear_conv.random_layer(seed)
        operands, options = qlinear_conv.operands_of(layer), qlinear_conv.options_of(layer)
        with np.load(RECORDING) as recorded:
            for conv in (jaxconv.conv, oracle.conv):
                y = qlinear_conv.in_jaxconv(*operands, conv, **options)
                self.assert_bitwise(y, recorded[str(seed)])

    @parameterized.parameters(name for name in ("xla", "cpu") if name in harness.ALL)
    def test_padding_is_the_real_value_zero(self, implementation):
        x = Quantized(np.uint8([[[130], [131]]]), 0.5, 128)
        w = Quantized(np.int8([[[1]], [[2]], [[3]]]), 4.0)
        y = jaxconv.conv(x, w, np.int32([10]), padding=1, implementation=implementation)
        self.assert_values(y.ravel(), [2 * (13 + 10), 2 * (8 + 10)])

    @harness.needs_cpu_kernels
    @parameterized.parameters(1, 3, 9, 17)
    @harness.sampled(4)
    def test_requantised_rows_of_any_length_are_stored_in_bounds(self, length):
        fields = {"quantization": "int8", "weight_quantization": "int8", "out_quantization": "int8"}
        problem = harness.case(size=length, kernel=1, layout="channels_first", **fields)
        with native.outside_xla(lambda: native.Pool(1)):
            self.check(problem, "cpu")

    def test_exact_sums_of_blocks_are_the_true_sum_rounded_once(self):
        """With float32 scales, neither a dequantised value nor a product fits in float32."""
        a, b = (oracle.quantize(each, "uint8", block_size=8) for each in (X[0], X[1]))

        def true(q):
            steps = np.int64(q.values) - np.int64(q.zero_point).repeat(8, 1)
            return steps * np.vectorize(fractions.Fraction)(np.float64(q.scale)).repeat(8, 1)

        expected = (true(a) @ true(b).T).astype(float).astype(np.float32)
        self.assert_bitwise(jaxconv.contract("ik,jk->ij", a, b, numerics=EXACT), expected)
        rounded_first = jaxconv.contract(
            "ik,jk->ij", a.dequantize(), b.dequantize(), numerics=EXACT
        )
        self.assertTrue((rounded_first != expected).any())

    @parameterized.parameters("mxfp4", "uint8", Recipe("int8", per_channel=True))
    @harness.sampled(3)
    def test_a_result_can_find_its_own_scales(self, recipe):
        options = {"numerics": EXACT, "requantize": recipe, "activation": "relu"}
        y, expected = (
            conv(X, in_int8()[1], BIAS, **options) for conv in (jaxconv.conv, oracle.conv)
        )
        self.assert_bitwise(y.dequantize(), oracle.dequantize(expected))

    def test_packed_weights_keep_their_scales(self):
        x, w = in_int8()
        first = Quantized(w.values.T, w.scale.T)
        packed = jaxconv.pack_weights(first, layout="channels_first")
        self.assert_bitwise(jaxconv.conv(x, packed), oracle.conv(x, w))

    def test_broadcast_axes_of_a_contraction(self):
        a, b = oracle.quantize(X, "int8", axis=1), oracle.quantize(W[:1], "int8", axis=-1)
        y = jaxconv.contract("...ik,...kj->...ij", a, b)
        self.assert_bitwise(y, oracle.contract("...ik,...kj->...ij", a, b))
        np.testing.assert_allclose(y, oracle.dequantize(a) @ oracle.dequantize(b), atol=1e-5)

    @harness.needs_cpu_kernels
    def test_explain_describes_the_sums(self):
        found = jaxconv.explain(*in_int8(), requantize=("uint8", 0.1, 3))
        self.assertEqual((found.implementation, found.out_dtype), ("cpu", "uint8"))
        self.assertEqual(found.plan.arithmetic, "uint8 by int8, int32 sums")


@harness.sampled(3)
class StreamsTest(harness.TracingTestCase):
    @parameterized.parameters("causal_conv", "causal_conv_transpose")
    def test_chunks_equal_the_whole(self, op):
        (x, w), history, parts = in_int8(), None, []
        for start, stop in ((0, 1), (1, 6), (6, 12)):
            y, history = getattr(jaxconv, op)(frames(x, start, stop), w, stride=2, history=history)
            parts.append(y)
        self.assertEqual(history.values.dtype, "uint8")
        whole = oracle.conv(x, w, stride=2, padding="causal", op=op.removeprefix("causal_"))
        self.assert_values(jnp.concatenate(parts, 1), whole)

    def test_blocks_stream_as_real_values(self):
        x, w = quantize(X, "mxfp4"), quantize(W, "mxfp4", axis=1)
        y, history = jaxconv.causal_conv(x, w, numerics=EXACT)
        self.assert_bitwise(y, oracle.conv(x, w, padding="causal", numerics=EXACT))
        self.assert_bitwise(history, x.dequantize()[:, -2:])

    def test_segments_start_from_the_zero_point(self):
        (x, w), ids = in_int8(), np.arange(24).reshape(2, 12) // 5
        y, _ = jaxconv.causal_conv(x, w, segment_ids=ids)
        self.assert_values(y, oracle.conv(x, w, op="causal_conv", segment_ids=ids))

    def test_a_history_with_other_scales_is_not_used(self):
        x, w = in_int8()
        history = jaxconv.initial_history(Quantized(x.values, 2 * x.scale, x.zero_point), w)
        with self.assertRaisesRegex(ValueError, "different scales"):
            jaxconv.causal_conv(x, w, history=history)
        self.assertTrue(np.isnan(jax.jit(jaxconv.causal_conv)(x, w, history=history)[0]).all())

    @parameterized.parameters(("uint8", {"scale": 0.03, "zero_point": 100}), ("mxfp8", {}))
    def test_stream_follows_a_quantised_model(self, format, options):
        def model(x):
            return jaxconv.conv(quantize(x, format, **options), in_int8()[1], padding="causal")

        stream = jaxconv.stream(model, X[:, :4])
        state, parts = stream.init(), []
        for chunk in np.split(X, 3, 1):
            state, y = stream.step(state, chunk)
            parts.append(y)
        np.testing.assert_allclose(jnp.concatenate(parts, 1), model(X), atol=1e-5)

    def test_stream_refuses_a_scale_that_reads_every_frame(self):
        model = functools.partial(jaxconv.conv, w=W, numerics=Numerics.preset("int8"))
        with self.assertRaisesRegex(ValueError, "mixes values from all along the time axis"):
            jaxconv.stream(model, X[:, :4])


@harness.sampled(3)
class TransformsTest(harness.TracingTestCase):
    @parameterized.parameters(None, "mxfp8", [("uint8", 0.02, 9)])
    def test_gradients_are_those_of_the_real_values(self, requantize):
        def layer(x, w, bias, real):
            x, w = real(quantize(x, "uint8")), real(quantize(w, "int8", axis=-1))
            y = jaxconv.conv(x, w, bias, padding=1, activation="silu", requantize=requantize)
            return (y if requantize is None else y.dequantize()).sum()

        gradients = jax.jit(jax.grad(layer, (0, 1, 2)), static_argnums=3)
        pairs = (gradients(X, W, BIAS, real) for real in (lambda q: q, Quantized.dequantize))
        for actual, expected in zip(*pairs, strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4)

    def test_a_frozen_operand_passes_gradients_to_its_scale(self):
        x, w = in_int8()

        def total(scale, real):
            return jaxconv.conv(x, real(Quantized(w.values, scale))).sum()

        actual, expected = (
            jax.grad(total)(w.scale, f) for f in (lambda q: q, Quantized.dequantize)
        )
        np.testing.assert_allclose(actual, expected, rtol=1e-5)

    def test_vmap_gives_each_item_its_own_scales(self):
        def layer(x):
            return jaxconv.conv(x[None], W, numerics=Numerics.preset("int8", cotangents="fp8"))

        for f in (layer, jax.grad(lambda x: (layer(x) ** 2).sum())):
            np.testing.assert_allclose(jax.vmap(f)(X), np.stack([f(x) for x in X]), atol=1e-5)

    def test_forward_mode_and_second_derivatives(self):
        def loss(w):
            return (jaxconv.conv(X, w, numerics=Numerics(operands="mxfp8")) ** 2).sum()

        plain = jax.grad(lambda w: (jaxconv.conv(X, w) ** 2).sum())
        actual, expected = (jax.jvp(g, (W,), (W,))[1] for g in (jax.grad(loss), plain))
        self.assertLess(np.linalg.norm(actual - expected), 0.1 * np.linalg.norm(expected))

    @parameterized.parameters(
        lambda x, w: jaxconv.conv(x, w),
        lambda x, w: jaxconv.conv(x, W, numerics=Numerics.preset("fp8")),
        lambda x, w: jaxconv.conv(X, Quantized(w.values, x[0, 0, :6])),
        lambda x, w: jaxconv.causal_conv(quantize(x, "uint8"), w)[0],
        lambda x, w: jaxconv.conv(quantize(x, "uint8"), w, requantize=("int4", 2, 1)).dequantize(),
        lambda x, w: jaxconv.contract("ntc,co->nto", quantize(x, "mxfp8"), W[0]),
        lambda x, w: quantize(x, "nvfp4").dequantize(),
    )
    def test_linear_transpose_is_straight_through(self, function):
        f = functools.partial(function, w=in_int8()[1])
        y, pull_back = jax.vjp(f, X)
        self.assertTrue(pull_back(y)[0].any())
        self.assert_values(jax.linear_transpose(f, X)(y)[0], pull_back(y)[0])

    @parameterized.parameters(
        (lambda x: jaxconv.conv(quantize(x, "int8"), W, activation="relu"), "an activation"),
        (lambda x: jaxconv.contract("ntc,ntc->n", quantize(x, "int8"), x), "multiplies a by b"),
        (lambda x: jax.jit(lambda x: quantize(x, "int8"))(x).dequantize(), "no straight-through"),
        (lambda x: quantize(x, "int8", scale=x[0, 0, 0]).dequantize(), "its scale or zero point"),
    )
    def test_linear_transpose_refuses_what_is_not_linear(self, f, message):
        with self.assertRaisesRegex(TypeError, message):
            jax.linear_transpose(f, X)(np.ones(jax.eval_shape(f, X).shape, np.float32))

    @parameterized.product(kind=["Auto", "Explicit"], recipe=["int8", "mxfp4"])
    @harness.exhaustive
    def test_a_sharded_batch(self, kind, recipe):
        def loss(x, w):
            numerics = Numerics(operands=recipe, cotangents=recipe)
            return (jaxconv.conv(x, w, padding=1, numerics=numerics) ** 2).sum()

        step = jax.jit(jax.value_and_grad(loss, (0, 1)))
        expected = step(X, W)
        types = (getattr(jax.sharding.AxisType, kind),)
        with jax.set_mesh(jax.make_mesh((2,), ("n",), types, devices=jax.devices("cpu")[:2])):
            actual = step(jax.device_put(X, jax.P("n")), W)
        for own, other in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
            np.testing.assert_allclose(own, other, rtol=1e-4, atol=1e-4)

    def test_export_with_a_symbolic_batch(self):
        def layer(x):
            return jaxconv.conv(x, W, BIAS, padding=1, numerics=Numerics.preset("int8"))

        shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 12, 40"), "float32")
        exported = jax.export.export(jax.jit(layer), platforms=["cpu", "cuda", "tpu"])(shape)
        self.assert_bitwise(exported.call(X), layer(X))


def unchanged_model(x, w, head):
    y = jax.lax.conv_general_dilated(x, w, [1], "SAME", dimension_numbers=("NWC", "WIO", "NWC"))
    return jaxconv.conv(y, head[None]) @ head


@harness.sampled(3)
class SimulationTest(harness.TracingTestCase):
    @parameterized.parameters(
        Numerics(operands="mxfp4", cotangents="mxfp8_e5m2", accumulate="exact"),
        Numerics.preset("int8", cotangents="int8"),
        Numerics.preset("fp8"),
    )
    def test_with_numerics_quantises_every_pass(self, numerics):
        def by_hand(x, w, head):
            y = jaxconv.conv(x, w, padding="same", numerics=numerics)
            y = jaxconv.conv(y, head[None], numerics=numerics)
            return jaxconv.contract("ntc,co->nto", y, head, numerics=numerics)

        def with_gradients(f):
            y, pull_back = jax.vjp(f, 500 * X, W, W[0, :6])
            return y, *pull_back(y)[:2]

        rewritten = jaxconv.with_numerics(unchanged_model, numerics)
        results = (
            jax.jit(with_gradients, static_argnums=0)(f)
            for f in (rewritten, by_hand, unchanged_model)
        )
        for actual, expected, plain in zip(*results, strict=True):
            self.assert_values(actual, expected)
            self.assertBetween(np.linalg.norm(actual - plain) / np.linalg.norm(plain), 1e-3, 0.5)

    def test_blocks_follow_each_pass(self):
        """A huge value spoils the others in its block: its row forward, and its column in dw."""
        a = np.ones((2, 2), np.float32)
        a[0, 0] = 2.0**20
        product = functools.partial(jaxconv.contract, "ik,kj->ij", numerics=Numerics("mxfp4"))
        y, pull_back = jax.vjp(product, a, jnp.eye(2))
        self.assert_values(y, [[2**20, 0], [1, 1]])
        self.assert_values(pull_back(jnp.eye(2))[1], [[2**20, 0], [1, 1]])

    def test_a_traced_gradient_is_quantised_too(self):
        gradient = jax.grad(lambda w: (jaxconv.conv(X, w) ** 2).sum())
        actual, plain = jaxconv.with_numerics(gradient, Numerics("mxfp8"))(W), gradient(W)
        self.assertBetween(np.linalg.norm(actual - plain) / np.linalg.norm(plain), 1e-3, 0.1)

    def test_a_format_still_has_no_scale(self):
        x, w = np.full((1, 1, 1), 500, np.float32), np.ones((1, 1, 1), np.float32)
        self.assertTrue(np.isnan(jaxconv.conv(x, w, numerics=Numerics("float8_e4m3fn"))))
        self.assertAlmostEqual(jaxconv.conv(x, w, numerics=Numerics("fp8")).item(), 500, 3)


class ErrorsTest(parameterized.TestCase):
    @parameterized.parameters(
        ({"workspace_limit": 10**9}, "workspace_limit=1000000000 does not apply"),
        ({"requantize": "int9"}, "In requantize, format='int9'"),
        ({"requantize": ("uint8", 0.1, 300)}, "In requantize, zero_point has 300"),
        ({"requantize": ("uint8", np.ones(5))}, r"In requantize, scale has shape"),
        ({"requantize": "int8", "numerics": Numerics(out_dtype="float16")}, "leave one out"),
        ({"x": X, "bias": np.zeros(6, "int32")}, "bias has dtype int32, but the sums are floats"),
        ({"x": X.astype("complex64")}, "dtype complex64, which a quantised call does not take"),
        ({"residual": Quantized(np.ones(6, "int8"))}, r"pass residual.dequantize\(\)"),
        ({"implementation": "pallas"}, "'pallas' cannot run this call"),
    )
    def test_bad_input_names_its_cause(self, changes, message):
        with self.assertRaisesRegex((TypeError, ValueError, NotImplementedError), message):
            jaxconv.conv(**dict(zip("xw", in_int8(), strict=True)) | changes)


if __name__ == "__main__":
    absltest.main()
