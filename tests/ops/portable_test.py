"""`accumulate="exact"` and `"sequential"`: the right bits, however they are run."""

import dataclasses
import functools
import re
from unittest import mock

import harness
import jax
import jax.numpy as jnp
import numpy as np
import scalar
from absl.testing import absltest, parameterized

import jaxconv
from jaxconv import Numerics
from jaxconv.check import data
from jaxconv.spec.geometry import PADDING_MODES, Axis
from jaxconv.sums import planes
from jaxconv.testing import oracle
from jaxconv.xla import padding

EXACT = Numerics(accumulate="exact")
MODES = ("exact", "sequential")


def with_gradients(**options):
    @jax.jit
    def function(x, w, g):
        y, pull_back = jax.vjp(functools.partial(jaxconv.conv, **options), x, w)
        return dict(zip("yxw", (y, *pull_back(g)), strict=True))

    return function


def paths(accumulate):
    """Pure JAX, and for exact sums also the default, which on a CPU is the kernel."""
    return ("xla", None) if accumulate == "exact" else ("xla",)


def on_planes(kind):
    """Returns a context that forces this kind of planes, whatever the CPU would choose."""
    return mock.patch.object(
        planes, "choose", lambda _, platform: kind if platform == "cpu" else planes.INT8
    )


def hard_data(shapes, dtypes):
    """Yields x, w and the cotangent, made hard for each of the three sums in turn."""
    source = data.stream(0)
    for pattern in data.PATTERNS:
        # The axes that x, w and g cancel along, and which of them is made like weights.
        for axes, weights in (((2, 1, None), 1), ((None, 2, 2), 1), ((0, None, 0), 2)):
            yield (
                pattern,
                [
                    data.make(
                        pattern,
                        shape,
                        dtype,
                        source,
                        summed_axis=axis,
                        terms=6 if i == weights else None,
                    )
                    for i, (shape, dtype, axis) in enumerate(zip(shapes, dtypes, axes, strict=True))
                ],
            )
    for _ in range(3):  # Any code at all, in all three.
        yield (
            "any bits",
            [
                source.random_raw(shape).astype(f"uint{8 * np.dtype(dtype).itemsize}").view(dtype)
                for shape, dtype in zip(shapes, dtypes, strict=True)
            ],
        )


@harness.sampled(2)
class AgainstFractionsTest(harness.TestCase):
    @parameterized.parameters(
        ("exact", "float32", "float32", "float32"),
        ("exact", "float16", "float16", "float32"),
        ("exact", "bfloat16", "bfloat16", "float32"),
        ("exact", "float8_e4m3fn", "float8_e5m2", "float32"),
        ("exact", "float32", "bfloat16", "bfloat16"),
        ("sequential", "float32", "float32", "float32"),
        ("sequential", "float16", "float16", "float16"),
        ("sequential", "bfloat16", "bfloat16", "bfloat16"),
        ("sequential", "float32", "float32", "bfloat16"),
        ("exact", "float32", "float32", "float32", planes.FLOAT64),
        ("exact", "float8_e5m2", "float16", "float32", planes.FLOAT64),
    )
    @harness.sampled(12)
    def test_forward_and_backward(self, accumulate, x_dtype, w_dtype, accumulator, kind=None):
        self.enter_context(on_planes(kind or planes.INT8))
        numerics = Numerics(accumulate=accumulate, accumulator=accumulator, out_dtype="float32")
        options = {"stride": 2, "padding": [(1, 1)], "numerics": numerics}
        functions = [with_gradients(**options, implementation=each) for each in paths(accumulate)]
        dtypes = {"y": "float32", "x": x_dtype, "w": w_dtype}
        for pattern, (x, w, g) in hard_data(
            [(3, 4, 3), (3, 3, 3), (3, 2, 3)], [x_dtype, w_dtype, "float32"]
        ):
            with np.errstate(invalid="ignore"):
                sums = scalar.conv1d(x, w, g, accumulate, accumulator, stride=2, low=1, high=1)
            candidates = [
                {"y": oracle.conv(x, w, **options)} | oracle.conv_gradients(g, x, w, **options)
            ]
            for device in harness.devices():
                with jax.default_device(device):
                    candidates += [function(x, w, g) for function in functions]
            for name, dtype in dtypes.items():
                expected = scalar.store(sums[name], dtype)
                for actual in candidates:
                    self.assertEqual(
                        np.asarray(actual[name]).tobytes(), expected.tobytes(), (pattern, name)
                    )

    def test_float64_is_no_oracle_for_the_cancelling_data(self):
        arrays = harness.case(size=[9], in_channels=9).make_arrays("cancelling")
        self.assertGreater(
            (oracle.conv(**arrays) != oracle.conv(**arrays, numerics=EXACT)).mean(), 0.9
        )

    def test_the_tied_data_has_ties(self):
        arrays = harness.case(size=[40]).make_arrays("tied")
        exact = oracle.conv(**arrays, numerics=Numerics(accumulator="float64", out_dtype="float64"))
        rounded = exact.astype(np.float32)
        self.assertGreater(
            (2 * np.abs(exact - rounded) == np.spacing(np.abs(rounded))).mean(), 0.05
        )


@harness.sampled(2)
class EdgeTest(harness.TestCase):
    def sums(self, rows, bias=None, **numerics):
        """Each row is a list of (x, w) pairs, and a group of its own."""
        x, w = np.moveaxis(np.array(rows, np.float32), -1, 0)
        numerics = Numerics(**{"accumulate": "exact"} | numerics)
        conv = functools.partial(jaxconv.conv, groups=len(rows), numerics=numerics)
        first, *others = (
            conv(x.T[None], w.T[:, None], bias, implementation=each).ravel()
            for each in paths(numerics.accumulate)
        )
        for other in others:
            self.assertEqual(np.asarray(other).tobytes(), np.asarray(first).tobytes())
        return first

    def test_ieee_cases(self):
        huge, tiny, inf, nan = float(np.finfo("f").max), 2.0**-149, np.inf, np.nan
        table = [
            ([(huge, huge), (tiny, 1), (huge, -huge)], tiny),  # No overflow on the way.
            ([(huge, 1), (2.0**103, 1), (0, 0)], inf),  # A tie at the top rounds up.
            ([(huge, 1), (2.0**103, 1), (tiny, -tiny)], huge),
            ([(1, 1), (2.0**-24, 1), (0, 0)], 1),
            ([(1, 1), (2.0**-24, 1), (tiny, tiny)], 1 + 2.0**-23),  # 274 bits below the tie.
            ([(-1, 1), (-(2.0**-24), 3), (tiny, tiny)], -1 - 2.0**-23),
            ([(tiny, 0.5), (0, 0), (0, 0)], 0.0),
            ([(tiny, 0.5), (tiny, tiny), (0, 0)], tiny),
            ([(tiny, -tiny), (0, 0), (0, 0)], -0.0),
            ([(-0.0, 1), (0, -1), (-0.0, 2)], 0.0),
            ([(inf, tiny), (huge, -huge), (0, 0)], inf),
            ([(inf, -1), (-inf, inf), (0, 0)], -inf),
            ([(inf, 1), (1, -inf), (0, 0)], nan),
            ([(0, inf), (1, 1), (0, 0)], nan),
            ([(-nan, 0), (1, inf), (0, 0)], nan),
        ]
        rows, expected = zip(*table, strict=True)
        self.assert_bitwise(self.sums(rows), np.array(expected, np.float32))

    def test_round_sum_is_the_only_rounding(self):
        row = [(1, 1), (2.0**-8, 1), (2.0**-40, 1)]
        self.assert_values(self.sums([row], round_sum="bfloat16"), [1.0078125])
        self.assert_values(self.sums([row], out_dtype="bfloat16"), [1])  # By way of float32.

    def test_sequential_sums_have_no_fma(self):
        a = 1 + 2.0**-12
        self.assert_values(
            self.sums([[(-a, a), (a, a)], [(1, 1), (0, 0)]], accumulate="sequential"), [0, 1]
        )

    @parameterized.parameters(*MODES)
    def test_a_subnormal_bfloat16_bias_survives_being_broadcast(self, accumulate):
        numerics = {"accumulate": accumulate, "out_dtype": "float32"}
        fields = {"size": [4], "batch": 2, "out_channels": 3, "bias": True, "residual": True}
        self.check(
            harness.case(**fields, dtype="bfloat16", numerics=numerics, patterns=["subnormal"])
        )

    @parameterized.parameters(planes.INT8, planes.FLOAT64)
    @harness.exhaustive
    def test_a_reduction_too_long_for_one_dot(self, kind):
        """Every digit is near -128, so each dot is as large as it can be."""
        self.enter_context(on_planes(kind))
        count, value = 2**19 + 3, -float(0x7E8081)
        x = np.full((1, count, 1), value, np.float32)
        expected = scalar.nearest(count * int(value) ** 2, "float32")
        for implementation in paths("exact"):
            y = jaxconv.conv(x, x.reshape(-1, 1, 1), numerics=EXACT, implementation=implementation)
            self.assert_values(y.ravel(), [expected])

    @parameterized.parameters(*PADDING_MODES)
    def test_every_copy_of_an_element_is_found_once_and_in_order(self, mode):
        for size, low, high in np.ndindex(4, 8, 8):
            axis = Axis(size + 1, low=low, high=high, mode=mode)
            source = np.pad(np.arange(axis.size), (low, high), **NUMPY_PADDING[mode])
            elements, copies = np.indices((4, 16), np.int32)
            place, exists = map(np.asarray, padding.place_of_copy(elements, copies, axis))
            exists = exists & (copies < axis.copies)
            for element in range(axis.size):
                found = place[element][exists[element] & (place[element] < axis.size + high)]
                self.assertEqual((found + low).tolist(), np.flatnonzero(source == element).tolist())


NUMPY_PADDING = {
    "zeros": {"constant_values": -1},
    "replicate": {"mode": "edge"},
    "reflect": {"mode": "reflect"},
    "circular": {"mode": "wrap"},
}


@harness.sampled(2)
class GeometryTest(harness.TestCase):
    """The portable config has more, which CI runs."""

    @harness.cross(
        [
            {
                "size": [4, 5, 3],
                "kernel": [2, 3, 2],
                "stride": [2, 1, 3],
                "dilation": [1, 2, 1],
                "padding": [[2, 1], [6, -1], [1, 4]],
                "padding_mode": ["replicate", "reflect", "circular"],
                "layout": "channels_first",
                "activation": "leaky_relu",
            },
            {  # The input gradient takes the first two axes by phase.
                "size": [8, 5, 4],
                "kernel": [4, 2, 2],
                "stride": [3, 1, 2],
                "dilation": [1, 3, 2],
                "padding": [[-1, 3], [4, -1], [1, 0]],
            },
        ],
        accumulate=MODES,
    )
    @harness.exhaustive
    def test_tiled_with_a_whole_epilogue(self, accumulate, **fields):
        case = harness.case(
            **fields,
            batch=2,
            groups=2,
            in_channels=6,
            out_channels=4,
            bias=True,
            residual="bfloat16",
            numerics={"accumulate": accumulate},
            patterns=["normal", "cancelling", *data.EXTREME_PATTERNS],
            checks=["forward", "gradients"],
        )
        self.check(harness.tiled(case, "xla", 0.1))


@harness.sampled(2)
class InvarianceTest(harness.TestCase):
    @harness.exhaustive
    def test_exact_bits_survive_batch_layout_tiling_and_channel_order(self):
        x, w, g = (
            harness.normal((3, 9, 8)),
            harness.normal((3, 8, 5), seed=1),
            harness.normal((3, 9, 5)),
        )
        options = {"padding": 1, "padding_mode": "reflect", "numerics": EXACT}
        function = with_gradients(**options)
        expected = {name: np.asarray(each) for name, each in function(x, w, g).items()}

        order, outputs = np.arange(8)[::-1], np.array([3, 0, 4, 1, 2])
        shuffled = function(x[::-1, :, order], w[:, order][..., outputs], g[::-1, :, outputs])
        self.assert_bitwise(shuffled["y"], expected["y"][::-1, :, outputs])
        self.assert_bitwise(shuffled["x"], expected["x"][::-1, :, order])
        self.assert_bitwise(shuffled["w"], expected["w"][:, order][..., outputs])

        other = with_gradients(**options, layout="channels_first", workspace_limit=24_000)
        first = other(x.swapaxes(1, 2), w.T, g.swapaxes(1, 2))
        for name in "yx":
            self.assert_bitwise(first[name].swapaxes(1, 2), expected[name])
        self.assert_bitwise(first["w"].T, expected["w"])

        self.assert_bitwise(
            jaxconv.conv(x[1:2], w, **options, implementation="reference"), expected["y"][1:2]
        )

    def test_vmap_and_forward_mode(self):
        x, w = harness.normal((2, 1, 6, 3)), harness.normal((2, 2, 3, 3))
        bias = data.make("subnormal", (3,), "float32", data.stream(0))
        conv = functools.partial(jaxconv.conv, numerics=EXACT)

        @jax.jit
        def function(x, w, bias):
            _, tangent = jax.jvp(
                lambda w, bias: conv(x[0], w, bias), (w[0], bias), (0 * w[0], bias)
            )
            return jax.vmap(lambda w: jax.vmap(lambda x: conv(x, w))(x))(w), tangent

        mapped, tangent = function(x, w, bias)
        self.assert_bitwise(
            mapped, np.array([[oracle.conv(a, b, numerics=EXACT) for a in x] for b in w])
        )
        self.assert_bitwise(tangent, np.broadcast_to(bias, tangent.shape))

    def test_second_order(self):
        x, w = harness.dyadic((1, 5, 2), "float32"), harness.dyadic((2, 2, 2), "float32")

        def curvature(numerics):
            def loss(x, w):
                return (
                    jaxconv.conv(x, w, padding=1, padding_mode="reflect", numerics=numerics) ** 2
                ).sum()

            return jax.jit(jax.grad(lambda w: jax.checkpoint(jax.grad(loss))(x, w).sum()))(w)

        self.assert_values(curvature(Numerics(accumulate="sequential")), curvature(Numerics()))


@harness.sampled(2)
class CompilationTest(harness.TestCase):
    @parameterized.parameters(*MODES)
    def test_lowers_for_cuda_with_no_convolution_and_only_integer_dots(self, accumulate):
        case = harness.case(
            size=[4, 9, 9], padding="causal", bias=True, numerics={"accumulate": accumulate}
        )
        loss = jax.value_and_grad(lambda arrays: case.function(None)(arrays).max())
        text = jax.jit(loss).trace(case.shapes()).lower(lowering_platforms=("cuda",)).as_text()
        self.assertNotRegex(text, "stablehlo.convolution|custom_call|[xi<](f|i|ui)64>")
        dots = re.findall(
            r"dot_general.*\(tensor<[\dx]*(\w+)>, tensor<[\dx]*(\w+)>\) -> tensor<[\dx]*(\w+)>",
            text,
        )
        allowed = {("i8", "i8", "i32"), ("i32", "i32", "i32")}
        self.assertEqual(set(dots), allowed if accumulate == "exact" else set())

    @parameterized.parameters(
        ("exact", {"dtype": "bfloat16", "residual": True}),
        ("exact", {"layout": "channels_first", "groups": 4, "padding_mode": "reflect"}),
        ("exact", {"size": [3, 3], "in_channels": 4096, "out_channels": 512, "dtype": "float16"}),
        ("sequential", {"dtype": "float8_e5m2", "residual": True}),
        (
            "fast",
            {
                "dtype": "float8_e4m3fn",
                "residual": True,
                "numerics": {"rounding": "stochastic", "round_result": "tf32"},
            },
        ),
        ("fast", {"dtype": "int8"}),
    )
    def test_within_the_workspace_limit(self, accumulate, fields):
        case = harness.case(**{"size": [700, 700], "padding": 1} | fields, workspace_limit=2**20)
        case = dataclasses.replace(case, numerics=case.numerics | {"accumulate": accumulate})
        self.assertLessEqual(
            harness.temporary_bytes(case, "xla"), harness.plan(case, "xla").workspace_bytes
        )
        self.assertLessEqual(harness.plan(case, "xla").workspace_bytes, 2**20)

    def test_float64_planes_are_within_the_workspace_limit(self):
        case = harness.case(size=[300, 300], numerics={"accumulate": "exact"}, in_channels=40)
        with on_planes(planes.FLOAT64):
            limited = dataclasses.replace(case, workspace_limit=2**22)
            self.assertLessEqual(harness.temporary_bytes(limited, "xla"), 2**22)

    def test_an_empty_batch(self):
        y = with_gradients(numerics=EXACT)(
            jnp.ones((0, 4, 2)), jnp.ones((2, 2, 3)), jnp.ones((0, 3, 3))
        )
        self.assertEqual((y["y"].shape, y["w"].any()), ((0, 3, 3), False))


if __name__ == "__main__":
    absltest.main()
