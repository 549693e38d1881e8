"""Every pure-JAX lowering and every branch on the CPU's flags, forced and seen to run."""

import dataclasses
import functools
from unittest import mock

import harness
import jax
from absl.testing import absltest, parameterized
from jax import lax

import jaxconv
from jaxconv.sums import fast, planes
from jaxconv.testing import oracle
from jaxconv.xla import hardware, lowerings, strategies, weight_lowerings
from jaxconv.xla.method import Lowering, Method

CHOOSERS = {"forward": "_cpu_forward", "weights": "_cpu_weight_gradient"}
ZEN_3, ZEN_4 = {"avx2"}, {"avx2", "avx512_vnni", "avx512_bf16"}

# The forward and weight-gradient lowerings, the groups, and the number of spatial axes.
FORCED = {
    "conv": (lowerings.CONV, weight_lowerings.CONV, 2, 2),
    "library conv": (lowerings.LIBRARY_CONV, weight_lowerings.BACKWARD_FILTER, 1, 3),
    "padded conv": (lowerings.PADDED_CONV, weight_lowerings.CONV, 1, 1),
    "planes": (lowerings.PLANES, weight_lowerings.CONV, 1, 3),
    "grouped matmul": (lowerings.GROUPED_MATMUL, weight_lowerings.GROUPED_MATMUL, 2, 2),
    "depthwise": (lowerings.DEPTHWISE, weight_lowerings.DEPTHWISE, 4, 2),
    **{f"matmul {n}": (lowerings.matmul(n), weight_lowerings.matmul(n), 1, 2) for n in range(3)},
}
CONV, PLANES, DEPTHWISE = lowerings.CONV.name, lowerings.PLANES.name, lowerings.DEPTHWISE.name
W_CONV, W_MATMUL = weight_lowerings.CONV.name, weight_lowerings.matmul(0).name
W_DEPTHWISE = weight_lowerings.DEPTHWISE.name


def matmul(split):
    return lowerings.matmul(split).name


# Layers large enough to pass over the lowering for tiny ones. Each has its forward lowering
# without and with bfloat16 dot products, and then that of its weight gradient.
LAYERS = [
    ({"size": [3, 12, 20], "in_channels": 40, "out_channels": 64}, PLANES, matmul(2), W_MATMUL),
    ({"size": [3, 20, 40], "in_channels": 32, "out_channels": 3}, PLANES, matmul(1), W_MATMUL),
    (
        {"size": [3, 70, 100], "in_channels": 96, "out_channels": 96, "samples": 64},
        *(PLANES, matmul(2), W_MATMUL),
    ),
    (
        {"size": [4, 9, 9], "kernel": [3, 1, 1], "in_channels": 16, "out_channels": 64},
        *(CONV, matmul(3), W_MATMUL),
    ),
    ({"size": [20, 34], "in_channels": 24, "dilation": 2}, CONV, matmul(1), W_MATMUL),
    ({"size": [20, 34], "in_channels": 3, "kernel": 7, "stride": 2}, CONV, CONV, W_CONV),
    ({"size": [300], "in_channels": 24, "dilation": 3}, PLANES, matmul(0), W_MATMUL),
    ({"size": [20, 20], "in_channels": 24, "kernel": 1}, CONV, matmul(2), W_MATMUL),
    (
        {"size": [20, 20], "in_channels": 24, "groups": 24, "out_channels": 48},
        *(DEPTHWISE, DEPTHWISE, W_DEPTHWISE),
    ),
    ({"size": [7, 7], "in_channels": 64}, matmul(2), matmul(2), W_MATMUL),
]


class OnTheCpu(harness.TestCase):
    def setUp(self):
        super().setUp()
        jax.clear_caches()  # The patches below are not part of jit's cache key.
        self.enter_context(jax.default_device(harness.devices()[0]))

    def force_flags(self, flags):
        self.enter_context(mock.patch.object(hardware, "cpu_flags", lambda: frozenset(flags)))

    def record(self, which, forced=None):
        """Returns a list that gets (lowering, operand dtype) whenever a tile's sums are traced."""
        choose, used = getattr(strategies, CHOOSERS[which]), []

        def chooser(spec):
            method = (
                Method(forced, hardware.Arithmetic("float32", "float32"))
                if forced
                else choose(spec)
            )

            def run(x, *others):
                used.append((method.lowering.name, x.dtype.name))
                return method.lowering.run(x, *others)

            spy = dataclasses.replace(method.lowering, run=run)
            return dataclasses.replace(method, lowering=spy)

        self.enter_context(mock.patch.object(strategies, CHOOSERS[which], chooser))
        return used


class LoweringsTest(OnTheCpu):
    @parameterized.named_parameters((name, *row) for name, row in FORCED.items())
    @harness.sampled(2)
    def test_forced(self, forward, weights, groups, rank):
        used = self.record("forward", forward), self.record("weights", weights)
        options = {"padding": [(2, 1)] * rank, "dilation": [*[1] * (rank - 1), 2], "groups": groups}
        x = harness.dyadic((2, *(4, 5, 6)[-rank:], 4), "float32")
        w = harness.dyadic((*(2, 3, 2)[-rank:], 4 // groups, 4), "float32")
        y = oracle.conv(x, w, **options)
        g = harness.dyadic(y.shape, "float32", seed=1)

        @jax.jit
        def run(x, w, g):
            conv = functools.partial(jaxconv.conv, implementation="xla", **options)
            y, pull_back = jax.vjp(conv, x, w)
            return y, *pull_back(g)

        gradients = oracle.conv_gradients(g, x, w, **options)
        for actual, expected in zip(run(x, w, g), (y, gradients["x"], gradients["w"]), strict=True):
            self.assert_values(actual, expected)
        self.assertEqual(used[0], [(forward.name, "float32")] * 2)  # For y, and for dx.
        self.assertEqual(used[1], [(weights.name, "float32")])

    def test_every_lowering_is_forced(self):
        for position, module in enumerate((lowerings, weight_lowerings)):
            defined = {each for each in vars(module).values() if isinstance(each, Lowering)}
            self.assertEmpty(defined - {row[position] for row in FORCED.values()})

    @parameterized.product(layer=LAYERS, dtype=["float32", "bfloat16"])
    @harness.sampled(8)
    def test_chosen_on_a_cpu_with_bfloat16_dot_products(self, layer, dtype):
        fields, *expected, of_weights = layer
        self.force_flags(ZEN_4)
        forward, weights = self.record("forward"), self.record("weights")
        options = {"padding": "causal", "patterns": ["dyadic"], "checks": ["forward", "gradients"]}
        self.check(harness.case(**fields, **options, dtype=dtype), "xla")
        self.assertEqual(forward[0][0], expected[dtype == "bfloat16"])
        self.assertEqual(weights[0][0], of_weights)

    @parameterized.parameters(*LAYERS)
    def test_bfloat16_is_treated_as_float32_on_other_cpus(self, fields, expected, *_):
        self.force_flags(ZEN_3)
        case = harness.case(**fields, padding="causal", dtype="bfloat16")
        self.assertEqual(harness.plan(case, "xla", platform="cpu").method, expected)


class FlagsTest(OnTheCpu):
    @parameterized.parameters((ZEN_4, matmul(0), "bfloat16"), (ZEN_3, CONV, "float32"))
    def test_a_bfloat16_convolution(self, flags, lowering, dtype):
        self.force_flags(flags)
        forward, weights = self.record("forward"), self.record("weights")
        fields = {"size": [160], "in_channels": 24, "dtype": "bfloat16", "patterns": ["dyadic"]}
        self.check(harness.case(**fields, checks=["forward", "gradients"]), "xla")
        self.assertEqual(forward[0], (lowering, dtype))
        self.assertEqual(weights[0], (W_MATMUL, dtype))

    @parameterized.parameters((ZEN_4, "bfloat16"), (ZEN_3, "float32"))
    def test_a_bfloat16_contraction(self, flags, dtype):
        self.force_flags(flags)
        dot = self.enter_context(mock.patch.object(fast, "dot", wraps=fast.dot))
        arguments = "ik,kj", harness.dyadic((5, 7)), harness.dyadic((7, 3))
        self.assert_values(jaxconv.contract(*arguments), oracle.contract(*arguments))
        self.assertEqual(dot.call_args.args[0].dtype, dtype)

    @parameterized.parameters(
        (ZEN_3, 256, planes.FLOAT64),
        (ZEN_3, 255, planes.INT8),
        (ZEN_4, 256, planes.INT8),
        ({"avx2", "avx_vnni"}, 256, planes.INT8),
        ((), 256, planes.INT8),
    )
    @harness.sampled(4)
    def test_an_exact_sum(self, flags, terms, kind):
        self.force_flags(flags)
        cut = mock.patch.object(planes.Planes, "cut", autospec=True, side_effect=planes.Planes.cut)
        cut, exact = self.enter_context(cut), jaxconv.Numerics(accumulate="exact")
        arguments = "ik,kj", harness.normal((2, terms)), harness.normal((terms, 3))
        actual = jaxconv.contract(*arguments, numerics=exact, workspace_limit=2**30)  # Pure JAX.
        self.assert_bitwise(actual, oracle.contract(*arguments, numerics=exact))
        self.assertEqual({call.args[0] for call in cut.call_args_list}, {kind})

    @parameterized.parameters(
        ("float16", "cuda", "float16", lax.Precision.DEFAULT),
        ("bfloat16", "cuda", "bfloat16", lax.Precision.DEFAULT),
        ("tf32", "cuda", "float32", lax.Precision.DEFAULT),
        ("float32", "cuda", "float32", lax.Precision.HIGHEST),
        ("float16", "cpu", "float32", lax.Precision.HIGHEST),
        ("bfloat16", "tpu", "bfloat16", lax.Precision.DEFAULT),
        ("float16", "tpu", "float16", lax.Precision.HIGHEST),
        ("float16", "rocm", "float16", lax.Precision.DEFAULT),
    )
    def test_the_cpus_flags_decide_only_its_bfloat16_dots(self, operands, platform, *expected):
        for flags in (ZEN_3, ZEN_4):
            self.force_flags(flags)
            self.assertEqual(hardware.dot_arithmetic([operands] * 2, "float32", platform), expected)


if __name__ == "__main__":
    absltest.main()
