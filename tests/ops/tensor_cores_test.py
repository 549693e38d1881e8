"""The emulated tensor cores: both oracles, the JAX version and the CPU kernel."""

import dataclasses
import functools
import itertools

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxconv
from jaxconv import Numerics, SumOrder
from jaxconv.check import data
from jaxconv.check.problems import CausalProblem, TransposedProblem
from jaxconv.cpu.codegen import host
from jaxconv.spec.accumulate.tensor_cores import UNITS
from jaxconv.testing import oracle

IMPLEMENTATIONS = [name for name in ("xla", "cpu") if name in harness.ALL]
# Each row of the table, with each type of operand that it takes.
ROWS = [
    (unit.gpus[-1], "float32" if name == "tf32" else name, unit.accumulator)
    for unit in UNITS
    for name in unit.operands
]
H100 = Numerics(accumulate="h100", out_dtype="float32")


def hard_rows(dtype, terms=1000):
    """Returns a and b. Sums cancel, underflow, overflow, and meet inf and NaN."""
    source, (_, least, largest) = data.stream(7), oracle.format_limits(dtype)
    made = [
        [data.make(pattern, (6, terms), dtype, source, terms=t, summed_axis=1) for t in (None, 4)]
        for pattern in data.PATTERNS
    ]
    a, b = (np.float64(np.concatenate(each)) for each in zip(*made, strict=True))
    normal, scales = a[6:12], 2.0 ** np.linspace(least / 2 - 12, least / 2, 6)[:, None]
    large = np.sqrt(largest) * 2.0 ** np.linspace(-5, 0, 6)[:, None]
    one_inf = np.where(np.arange(terms) == 100, [[np.inf], [-np.inf]] * 3, normal)
    every = [
        (normal * scales, normal[::-1] * scales),
        (normal * large, normal[::-1] * large),
        (one_inf, normal[::-1]),
        # The largest sum of a block, and then its opposite.
        (np.full((1, terms), largest), np.where(np.arange(terms) // 32 % 2, -1, 1)[None] * 1.9999),
        (np.full((1, terms), 2 - 2.0 ** -oracle.format_limits(dtype)[0]),) * 2,
    ]
    with np.errstate(all="ignore"):
        return [np.concatenate(each).astype(dtype) for each in zip((a, b), *every, strict=True)]


def dots(a, b, numerics, implementation):
    """Returns each row's dot, as a convolution with a group for each."""
    x, w = a.reshape(1, 1, -1), b.T[None]
    y = jaxconv.conv(x, w, groups=len(a), numerics=numerics, implementation=implementation)
    return y.ravel()


class ArithmeticTest(harness.TestCase):
    @parameterized.parameters(ROWS)
    @harness.sampled(20)
    def test_all_four_versions_agree_on_long_sums(self, gpu, dtype, accumulator):
        a, b = hard_rows(dtype)
        c = np.zeros((), accumulator)
        expected = oracle.tensor_core_dot(a, b, c, gpu)
        self.assert_bitwise(oracle.scalar_tensor_core_dot(a[::3], b[::3], c, gpu), expected[::3])
        numerics = Numerics(accumulate=gpu, accumulator=accumulator, out_dtype=accumulator)
        for implementation in IMPLEMENTATIONS:
            for backend in harness.backends(implementation):
                with backend:
                    self.assert_bitwise(dots(a, b, numerics, implementation), expected)
        self.assertTrue(np.isnan(expected).any())
        if dtype == "bfloat16" or (dtype, accumulator) == ("float16", "float16"):
            finite = np.isfinite(a).all(1) & np.isfinite(b).all(1)
            self.assertTrue(np.isinf(expected[finite]).any())
            self.assertTrue(((expected != 0) & (abs(expected) < np.finfo(accumulator).tiny)).any())

    @parameterized.parameters(
        # A term is cut at 23, 24 or 25 bits below the largest, and the sum toward zero.
        ("v100", "float16", [1, 2**-12, 2**-12], [1, 2**-12, 2**-12], 0, 1),
        ("a100", "float16", [1, 2**-12, 2**-12], [1, 2**-12, 2**-12], 0, 1 + 2**-23),
        ("a100", "float16", [2**-12] * 4, [2**-13] * 4, 1, 1),
        ("h100", "float16", [2**-12] * 4, [2**-13] * 4, 1, 1 + 2**-23),
        ("h100", "float16", [2**-12], [-(2**-13)], 1, 1 - 2**-24),
        ("h100", "float16", [2**-13], [-(2**-13)], 1, 1),
        # 1.5 * 1.5 counts with the exponent 0, so one more bit is kept than for 2.25 * 1.
        ("v100", "float16", [1.5, 2**-12, 2**-12], [1.5, 2**-11, 2**-11], 0, 2.25 + 2**-22),
        ("v100", "float16", [2.25, 2**-12, 2**-12], [1, 2**-11, 2**-11], 0, 2.25),
        # A subnormal operand counts with the least normal exponent, and a zero with none.
        ("v100", "float16", [2**-24, 2**-24], [1, 2**-14], 0, 2**-24),
        ("v100", "float16", [0, 2**-14], [2**15, 2**-14], 0, 2**-28),
        ("h100", "float8_e4m3fn", [1, 2**-6, 2**-6], [1, 2**-7, 2**-8], 0, 1 + 2**-13),
        ("h100", "float8_e4m3fn", [16, 2**-3], [16, 2**-3], 0, 256),
        ("b200", "float8_e4m3fn", [16, 2**-3], [16, 2**-3], 0, 256 + 2**-6),
        ("a100", "float32", [1 + 2**-10 - 2**-23], [1], 0, 1),
        # Products past float32's range are held, and only a block's result overflows.
        ("h100", "bfloat16", [2**100, 2**100], [2**100, -(2**100)], 1, 0),
        ("h100", "bfloat16", [2**127], [1], 2**127, np.inf),
        ("h100", "bfloat16", [2**-100], [2**-49], 2**-149, 2**-148),
        ("h100", "bfloat16", [np.inf, 1], [0, 1], 0, np.nan),
    )
    def test_worked_examples(self, gpu, dtype, a, b, c, expected):
        a, b = (np.array(each, float).astype(dtype) for each in (a, b))
        for dot in (oracle.tensor_core_dot, oracle.scalar_tensor_core_dot):
            self.assert_values(dot(a, b, np.float32(c), gpu), expected)

    def test_a_zero_sum_is_positive(self):
        a, b = np.float16([-0.0, -(2**-20)]), np.float16([1, 2**-20])
        self.assertFalse(np.signbit(oracle.tensor_core_dot(a, b, np.float16(-0.0), "h100")))

    @harness.needs_cpu_kernels
    @harness.exhaustive
    def test_the_kernel_with_other_vector_widths(self):
        a, b = hard_rows("bfloat16", 200)
        for lanes in (4, 16):
            with host.forced_host(dataclasses.replace(host.current_host(), lanes=lanes)):
                self.assert_bitwise(
                    dots(a, b, H100, "cpu"), oracle.tensor_core_dot(a, b, 0, "h100")
                )


class OrderTest(harness.TestCase):
    """The oracle's orders, against the loops of the kernels that they describe."""

    X, W = (
        harness.normal((1, 2, 3, 2, 72), "bfloat16"),
        harness.normal((2, 3, 2, 72, 5), "bfloat16"),
    )

    def by_steps(self, steps, width):
        x, w = (np.zeros((len(steps), width, *shape), "bfloat16") for shape in ((), (5,)))
        for i, (tap, first) in enumerate(steps):
            own = np.s_[first : first + width]
            count = len(self.W[tap][own])
            x[i, :count], w[i, :count] = self.X[0][tap][own], self.W[tap][own]
        return oracle.tensor_core_dot(x.ravel(), w.reshape(-1, 5).T, 0, "h100")

    def check(self, order, expected):
        numerics = dataclasses.replace(H100, order=order)
        self.assert_bitwise(oracle.conv(self.X, self.W, numerics=numerics).ravel(), expected)

    def test_the_default_is_the_hopper_kernels(self):
        loops = itertools.product(range(2), range(2), (0, 32, 64), range(3))
        self.check(None, self.by_steps([((d, h, w), c) for d, w, c, h in loops], 32))

    def test_patch_matrices(self):
        taps = list(np.ndindex(2, 3, 2))
        by_tap = [(tap, c) for tap in taps for c in range(72)]
        self.check(SumOrder(1, "outside"), self.by_steps(by_tap, 1))
        self.check(SumOrder(1, "inside"), self.by_steps(sorted(by_tap, key=lambda s: s[1]), 1))

    def test_split_k_and_promotion(self):
        steps = [(tap, c) for c in (0, 32, 64) for tap in np.ndindex(2, 3, 2)]
        for order, parts in (
            (SumOrder(32, "inside", 5), [steps[i : i + 8] for i in range(0, 36, 8)]),
            (SumOrder(32, "inside", 2, True), [steps[:12] + steps[24:], steps[12:24]]),
            (SumOrder(32, "inside", promote_every=512), [steps[:16], steps[16:32], steps[32:]]),
        ):
            self.check(order, sum(self.by_steps(part, 32) for part in parts))

    def test_a_contraction_goes_up_its_summed_indices(self):
        a, b = self.X.reshape(4, 3, 72), self.W[:, :, 0, :, :2].reshape(3, 72, 4)
        expected = oracle.tensor_core_dot(a.reshape(4, 1, -1), b.reshape(-1, 4).T, 0, "h100")
        self.assert_bitwise(jaxconv.contract("ikl,klj->ij", a, b, numerics=H100), expected)


def case(kind=harness.ConvProblem, *, gpu="h100", order=None, numerics=(), **fields):
    defaults = {"size": [5, 6], "in_channels": 40, "out_channels": 35, "dtype": "bfloat16"}
    defaults |= {"patterns": ["normal", "special"], "checks": ["forward", "gradients"]}
    numerics = {"accumulate": gpu, "order": order, "out_dtype": "float32", **dict(numerics)}
    return harness.case(kind, numerics=numerics, **defaults | fields)


FP8 = {"operands": "float8_e4m3fn", "cotangents": "float8_e5m2"}
LAYERS = {
    "padded": case(padding=1, bias=True, activation="relu"),
    "strided": case(gpu="a100", stride=[2, 3], padding=[[1, 2], 1], layout="channels_first"),
    "dilated_and_strided": case(gpu="v100", dtype="float16", stride=2, dilation=2, padding=2),
    "reflected": case(padding=2, padding_mode=["reflect", "replicate"], batch=2),
    "three_axes": case(size=[3, 4, 3], kernel=[2, 3, 2], dtype="float32", norm=True),
    "depthwise": case(size=[30], groups=20, in_channels=20, out_channels=20, padding="causal"),
    "grouped": case(groups=2, out_channels=6, dtype="float32", numerics={"operands": "tf32"}),
    "half_accumulator": case(dtype="float16", numerics={"accumulator": "float16"}),
    "fp8_arrays": case(gpu="ada", dtype="float8_e4m3fn", weight_dtype="float8_e5m2"),
    "fp8_training": case(dtype="float32", numerics=FP8, order={"promote_every": 64}),
    "widened_operand": case(dtype="float32", weight_dtype="float16", size=[9]),
    "split": case(order={"channel_block": 16, "taps": "inside", "split_k": 4}, stride=2, padding=1),
    "interleaved": case(order={"channel_block": 8, "split_k": 3, "interleave": True}),
    "patch_matrix": case(order={"channel_block": 1, "taps": "outside"}, in_channels=3, padding=1),
    "sampled": case(samples=5, batch=3, patterns=["normal"]),
    "stream": case(CausalProblem, size=[7, 4], chunks=[1, 4, 2], checks=["forward", "whole"]),
    "transposed": case(TransposedProblem, stride=2, padding=1, bias=True),
    "transposed_fp8": case(TransposedProblem, size=[9], stride=3, numerics=FP8, dtype="float32"),
    "transposed_split": case(TransposedProblem, size=[4, 3], stride=2, order={"split_k": 3}),
    "circular": case(TransposedProblem, size=[4], stride=2, padding=1, padding_mode="circular"),
}
CONTRACTIONS = {
    "gemm": ("ik,jk->ij", [9, 70], [20, 70], {"alpha": 0.75, "beta": 2}),
    "batched": ("bikl,bklj->bji", [3, 4, 5, 9], [3, 5, 9, 2], {}),
    "window": ("(h+r)c,rcj->hj", [21, 5], [5, 5, 7], {"stride": 2, "padding": 2, "mirror_b": "r"}),
    "outer_product": ("i,j->ij", [20], [19], {}),
    "dot": ("k,k->", [300], [300], {}),
    "every": ("ik,kj->ij", [9, 40], [40, 8], {"every": 5}),
}


class CallsTest(harness.TestCase):
    """Results and gradients are compared with the oracle's, bitwise."""

    @parameterized.product(name=list(LAYERS), implementation=IMPLEMENTATIONS)
    @harness.sampled(20)
    def test_convolutions(self, name, implementation):
        self.check(LAYERS[name], implementation)

    @parameterized.parameters(*CONTRACTIONS)
    @harness.sampled(6)
    def test_contractions(self, name):
        *shapes, fields = CONTRACTIONS[name]
        fields = fields | {"dtype": "float16", "patterns": ["normal", "special"]}
        numerics = {"accumulate": "a100", "order": {"split_k": 2} if name == "gemm" else None}
        problem = harness.contraction(*shapes, numerics=numerics, **fields)
        self.check(dataclasses.replace(problem, checks=["forward", "gradients"]))

    @harness.exhaustive
    def test_tiles_keep_the_bits_and_the_limit(self):
        tiled = harness.tiled(dataclasses.replace(LAYERS["split"], checks=["forward"]), "xla", 0.1)
        self.check(tiled)
        self.assertLessEqual(harness.temporary_bytes(tiled, "xla"), tiled.workspace_limit)

    def test_a_cotangent_is_rounded_to_the_operands_format(self):
        x, w, dy = harness.normal((3, 40)), harness.normal((40, 50)), harness.normal((3, 50))
        numerics = Numerics("bfloat16", "h100")
        product = functools.partial(jaxconv.contract, "ik,kj->ij", b=w, numerics=numerics)
        half = dy.astype("bfloat16")[:, None], w.astype("bfloat16")
        self.assert_bitwise(jax.vjp(product, x)[1](dy)[0], oracle.tensor_core_dot(*half, 0, "h100"))

    def test_with_numerics(self):
        x, w = harness.normal((1, 100, 3), "float16"), harness.normal((90, 3, 20), "float16")

        def model(x, w):
            numbers, wide = ("NWC", "WIO", "NWC"), jnp.float32
            y = jax.lax.conv_general_dilated(
                x, w, [1], "VALID", dimension_numbers=numbers, preferred_element_type=wide
            )
            return y, y[0] @ y[0].T

        y, gram = jax.jit(jaxconv.with_numerics(model, Numerics(accumulate="ada")))(x, w)
        numerics = Numerics(accumulate="ada", out_dtype="float32")
        self.assert_bitwise(y, oracle.conv(x, w, numerics=numerics))
        self.assert_bitwise(gram, oracle.tensor_core_dot(y[0][:, None], y[0], 0, "ada"))

    @harness.exhaustive
    def test_transformations(self):
        x, w = harness.normal((4, 12, 40), "bfloat16"), harness.normal((3, 40, 20), "bfloat16")
        conv = functools.partial(jaxconv.conv, padding=1, stride=2, numerics=H100)

        def both(x, w):
            y, pull_back = jax.vjp(conv, x, w)
            return y, *pull_back(y)

        expected = jax.jit(both)(x, w)
        mesh = jax.make_mesh(
            (2, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2, devices=jax.devices("cpu")[:4]
        )
        split = jax.device_put(x, jax.NamedSharding(mesh, jax.P("a", "b")))
        shape = jax.export.symbolic_shape("n, 4 * t, 40")
        exported = jax.export.export(jax.jit(both))(jax.ShapeDtypeStruct(shape, x.dtype), w)
        for found in (jax.jit(both)(split, w), exported.call(x, w)):
            jax.tree.map(self.assert_bitwise, tuple(found), expected)
        self.assert_bitwise(jax.vmap(conv, (0, None))(x[:, None], w)[:, 0], expected[0])
        self.assert_bitwise(jax.jvp(lambda x: conv(x, w), (x,), (x,))[1], expected[0])
        second = jax.grad(lambda w: jnp.sum(jnp.float32(both(x, w)[1]) ** 2))
        self.assertTrue(np.isfinite(np.float32(second(w))).all())

    @harness.exhaustive
    def test_with_numerics_over_a_gradient_of_its_own(self):
        x, w = harness.normal((1, 12, 40)), harness.normal((3, 40, 20))
        gradient = jax.grad(lambda w: jnp.sum(jaxconv.conv(x, w) ** 2))
        found = jaxconv.with_numerics(gradient, Numerics("float16", "v100"))(w)
        np.testing.assert_allclose(found, gradient(w), atol=0.3)


class RefusalsTest(harness.TestCase):
    @parameterized.parameters(
        ("v100", "bfloat16", "bfloat16", {}, "'v100' take no bfloat16 operands.*'float16'"),
        ("v100", "float32", "float32", {}, "'v100' take no float32 or tf32"),
        ("a100", "float8_e4m3fn", "float8_e4m3fn", {}, "'a100' take no float8_e4m3fn"),
        ("h100", "float32", "float32", {"operands": "float8_e5m2fnuz"}, "no float8_e5m2fnuz"),
        ("h100", "float16", "bfloat16", {}, "cannot multiply float16 by bfloat16"),
        ("h100", "bfloat16", "bfloat16", {"accumulator": "float16"}, "no accumulator='float16'"),
        ("h100", "float16", "float16", {"order": {"promote_every": 24}}, "a multiple of 16"),
    )
    def test_what_a_gpu_lacks(self, gpu, x_dtype, w_dtype, fields, message):
        x, w, numerics = (
            np.ones((1, 4, 2), x_dtype),
            np.ones((1, 2, 2), w_dtype),
            Numerics(accumulate=gpu, **fields),
        )
        with self.assertRaisesRegex(ValueError, message):
            jaxconv.conv(x, w, numerics=numerics)
        with self.assertRaisesRegex(ValueError, message):
            jaxconv.contract("ik,kj->ij", x[0], w[0], numerics=numerics)

    @parameterized.parameters(
        (lambda: SumOrder(channel_block=0), "channel_block=0"),
        (lambda: SumOrder(split_k=10**9), "split_k=1000000000 is too large"),
        (lambda: SumOrder(taps="in"), "taps='in'"),
        (lambda: Numerics(order=SumOrder(split_k=2)), "accumulate='h100'"),
        (lambda: Numerics(accumulate="h100", order="cutlass"), "order='cutlass'"),
        (lambda: Numerics(accumulate="h100", order={"splitk": 2}), "split_k"),
        (lambda: oracle.tensor_core_dot(np.ones(2), np.ones(2), 0, "h100"), "no float64"),
        (lambda: oracle.tensor_core_dot(np.ones(2), np.ones(3), 0, "h100"), "last axes"),
        (lambda: oracle.tensor_core_dot(*np.ones((2, 2), "f2"), 0, "mi300"), "gpu='mi300'"),
    )
    def test_bad_arguments(self, call, message):
        with self.assertRaisesRegex((ValueError, TypeError), message):
            call()

    def test_an_order_for_copied_padding(self):
        x, w = np.ones((1, 4, 2), "float16"), np.ones((3, 2, 2), "float16")
        options = {"padding": 1, "padding_mode": "circular"}
        numerics = Numerics(accumulate="h100", order=SumOrder(split_k=2))
        with self.assertRaisesRegex(NotImplementedError, "pad x yourself"):
            jaxconv.conv_transpose(x, w, numerics=numerics, **options)

    def test_integers_have_one_sum_anyway(self):
        a = np.arange(40, dtype="int8")
        self.assertEqual(jaxconv.contract("k,k", a, a, numerics=Numerics(accumulate="v100")), 20540)


if __name__ == "__main__":
    absltest.main()
