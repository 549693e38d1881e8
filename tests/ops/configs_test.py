"""The bundled correctness configs, in every implementation that supports them."""

import dataclasses
import functools
import itertools

import harness
import jax
import numpy as np
from absl.testing import absltest, parameterized

import jaxconv
from jaxconv.sweep import config
from jaxconv.testing import ValidationReport, oracle

HALF = config.load("half_conv3d")
SMALL_HALF = [case for case in HALF if case.workspace_limit is None]
OVER_BUDGET = next(case for case in HALF if case.workspace_limit)
GGML = jaxconv.Numerics.preset("ggml_cudnn")


def supported(cases, but=None):
    return parameterized.named_parameters(
        (f"{case.name} {implementation}", case, implementation)
        for case, implementation in itertools.product(cases, harness.ALL)
        if harness.supports(implementation, case) and (case.name, implementation) != but
    )


def scalar_loop(x, w, case):
    """Channels-first Conv3D of float16-rounded operands, one product at a time."""
    x, w = x.astype("float16").tolist(), w.tolist()
    spec = case.spec()
    axes, y = spec.geometry.axes, np.zeros(spec.out_shape)
    for item, out, *position in np.ndindex(y.shape):
        for channel, *tap in np.ndindex(case.in_channels, *spec.geometry.w_shape[:3]):
            d, h, v = (
                o * a.stride + k * a.dilation - a.low
                for o, k, a in zip(position, tap, axes, strict=True)
            )
            if axes[0].mode == "replicate":
                d = min(max(d, 0), axes[0].size - 1)
            if all(0 <= index < axis.size for index, axis in zip((d, h, v), axes, strict=True)):
                y[item, out, *position] += (
                    x[item][channel][d][h][v] * w[out][channel][tap[0]][tap[1]][tap[2]]
                )
    return y


@harness.sampled(2)
class HalfConv3dTest(harness.TestCase):
    @parameterized.product(
        implementation=harness.ALL,
        group=list(range(len(SMALL_HALF) // 12)),  # One geometry and input dtype.
    )
    @harness.sampled(48)
    def test_small_cases(self, implementation, group):
        def key(case):
            return (str(case.size), case.in_channels, str(case.padding), case.dtype)

        cases = sorted(SMALL_HALF, key=key)[12 * group : 12 * group + 12]
        if implementation != "xla":  # Each output type once, with bias and packing taking turns.
            cases = [
                case
                for index, case in enumerate(cases)
                if (index % 6 // 2 + group) % 4 == 2 * bool(case.bias) + case.packed
            ]
        self.assertLen({str(case.numerics) for case in cases}, 3)
        arrays = dataclasses.replace(cases[0], bias="float32").make_arrays("normal")
        x, w = arrays["x"], arrays["w"]
        unbiased = scalar_loop(x, w, cases[0])
        for backend in harness.backends(implementation):
            with backend:
                sums = np.asarray(
                    cases[0].function(implementation, numerics=GGML)({"x": x, "w": w})
                )
                for case in cases:
                    bias = {"bias": arrays["bias"]} if case.bias else {}
                    y = case.function(implementation)(case.prepared({"x": x, "w": w, **bias}))
                    added = arrays["bias"][:, None, None, None] if case.bias else np.float32(0)
                    numerics = case.spec().numerics
                    stepwise = (sums + added if case.bias else sums).astype(
                        numerics.round_result or "float32"
                    )
                    self.assert_bitwise(y, stepwise.astype(numerics.out_dtype))
                    report = ValidationReport()
                    rtol = 0.01 if numerics.round_result else 0.001
                    report.check(
                        case.name, np.asarray(y, float), unbiased + added, rtol=rtol, atol=0.002
                    )
                    report.raise_if_failed()

    @harness.each_implementation
    def test_repeats_are_bitwise_equal(self, implementation):
        self.check(
            dataclasses.replace(SMALL_HALF[-49], checks=["forward", "repeat"]), implementation
        )

    @harness.jitted_and_not
    @harness.each_implementation
    def test_identity_is_exact_at_ties(self, implementation):
        ties = np.array([1.00048828125, -1.00048828125, 1.00146484375, -1.00146484375], "float32")
        x, w = np.resize(ties, (2, 3, 4, 5, 1)), np.ones((1, 1, 1, 1, 1), "float16")
        conv = functools.partial(jaxconv.conv, numerics=GGML, implementation=implementation)
        for backend in harness.backends(implementation):
            with backend:
                expected = np.resize([1, -1, 1.001953125, -1.001953125], x.shape)
                self.assert_values(self.variant(conv)(x, w), expected)

    @parameterized.parameters(*harness.ALL_BUT_PALLAS)
    @harness.exhaustive
    def test_over_budget(self, implementation):
        """The limit is raised until tiles are whole frames, and the last tile is partial."""
        arrays = OVER_BUDGET.prepared(OVER_BUDGET.make_arrays("dyadic"))

        def depth(limit):
            options = OVER_BUDGET.options | {"workspace_limit": limit, "platform": "cpu"}
            tile = jaxconv.explain(**arrays, **options, implementation=implementation).plan.tile
            return tile[1] if tile[2:4] == (32, 32) else 0

        limit = OVER_BUDGET.workspace_limit  # The CPU kernels' tiles follow the cache instead.
        if implementation in harness.PURE_JAX:
            limit = next(each for each in range(2**28, 2**31, 2**24) if depth(each) in (2, 4, 5))
        problem = dataclasses.replace(OVER_BUDGET, workspace_limit=limit)
        self.check(problem, implementation)
        compiled = jax.jit(problem.function(implementation)).lower(arrays).compile()
        self.assertLessEqual(compiled.memory_analysis().temp_size_in_bytes, limit)


@harness.sampled(2)
class Im2colConfigTest(harness.TestCase):
    # The longest case takes minutes to interpret. CI runs it with `jaxconv sweep im2col`.
    @supported(config.load("im2col"), but=("long sums dtype=float16", "pallas"))
    @harness.sampled(16)
    def test_exact_on_dyadic_data(self, case, implementation):
        checks = case.checks if implementation == "im2col" else ["forward"]
        self.check(dataclasses.replace(case, patterns=["dyadic"], checks=checks), implementation)

    @parameterized.named_parameters((case.name, case) for case in config.load("im2col"))
    @harness.sampled(8)
    def test_patches_times_weights_is_the_convolution(self, case):
        x, w = (
            harness.normal(shape.shape, "float16", scale=0.1).astype(case.dtype)
            for shape in case.shapes().values()
        )
        columns = jaxconv.im2col(x, w.shape[2:], **case.geometry_options, out_dtype="float32")
        product = np.moveaxis(
            np.asarray(columns) @ w.reshape(len(w), -1).T.astype("float32"), -1, 1
        )
        for implementation in harness.PURE_JAX:
            y = jaxconv.conv(x, w, **case.options, implementation=implementation)
            np.testing.assert_allclose(y, product, rtol=0, atol=2e-5)

    @harness.each_implementation
    def test_offset_view_of_a_larger_array(self, implementation):
        x = harness.dyadic((3, 4, 7, 15, 12), "float16")[1:, 1:3, 2:, 1::2, 2:11]
        w = harness.dyadic((4, 2, 2, 3, 2), "float16")
        options = {
            "stride": (2, 1, 2),
            "padding": (1, 2, 1),
            "dilation": (2, 1, 2),
            "layout": "channels_first",
        }
        self.assert_bitwise(
            jaxconv.im2col(x, (2, 3, 2), **options), oracle.im2col(x, (2, 3, 2), **options)
        )
        for backend in harness.backends(implementation):
            with backend:
                y = jaxconv.conv(x, w, **options, implementation=implementation)
                self.assert_values(y, oracle.conv(x, w, **options))


@harness.sampled(2)
class BatchedConv1dTest(harness.TestCase):
    @supported(config.load("batched_conv1d"))
    @harness.sampled(12)
    def test_each_item_equals_its_own_convolution(self, case, implementation):
        self.check(dataclasses.replace(case, patterns=["normal"]), implementation)


if __name__ == "__main__":
    absltest.main()
