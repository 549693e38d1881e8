"""`accumulate="winograd"`: the kernels, the error bound, and other people's Winograd kernels."""

import dataclasses

import commands
import harness
import jax
import numpy as np
from absl.testing import absltest, parameterized

import jaxconv
from jaxconv import Numerics
from jaxconv.check.problems import CausalProblem, TransposedProblem
from jaxconv.testing import error_bound, oracle

WINOGRAD = Numerics(accumulate="winograd")
# The transforms of the inputs, the taps and the products, with the points 0, ±1 and ±2.
TEXTBOOK = {
    2: (
        [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
        np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2,
        [[1, 1, 1, 0], [0, 1, -1, -1]],
    ),
    4: (
        [
            [4, 0, -5, 0, 1, 0],
            [0, -4, -4, 1, 1, 0],
            [0, 4, -4, -1, 1, 0],
            [0, -2, -1, 2, 1, 0],
            [0, 2, -1, -2, 1, 0],
            [0, 4, 0, -5, 0, 1],
        ],
        np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
        [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
    ),
}


def textbook_winograd(x, w, tile):
    """Returns a float32 Winograd convolution, with no padding, whose outputs fill whole tiles."""
    b, g, a = map(np.float32, TEXTBOOK[tile])
    tiles = np.lib.stride_tricks.sliding_window_view(x, (tile + 2,) * 2, (1, 2))[:, ::tile, ::tile]
    weights = g @ w.transpose(2, 3, 0, 1) @ g.T
    y = a @ np.einsum("nhwcpq,copq->nhwopq", b @ tiles @ b.T, weights) @ a.T
    return y.transpose(0, 1, 4, 2, 5, 3).reshape(len(x), x.shape[1] - 2, x.shape[2] - 2, -1)


def spikes_and_identity():
    """Returns data where an output is one small input, in a tile with far larger ones."""
    x = harness.normal((1, 18, 26, 16)) ** 9
    w = np.zeros((3, 3, 16, 16), "float32")
    w[1, 1] = np.eye(16)
    return x, w


def is_within(y, x, w, numerics):
    error = np.abs(np.float64(y) - oracle.conv(x, w))
    return (error <= error_bound(x, w, numerics=numerics)).all()


@harness.needs_cpu_kernels
class KernelTest(harness.TestCase):
    @parameterized.parameters(
        ("4x4", {"size": [21, 30]}),
        ("4x4", {"size": [4, 13, 14], "padding_mode": "reflect", "layout": "channels_first"}),
        ("4x4", {"kind": CausalProblem, "size": [5, 14, 15], "chunks": [2, 3], "norm": True}),
        ("4x4", {"kind": TransposedProblem, "size": [15, 17], "groups": 2}),
        ("4, 3", {"size": [301], "activation": "gelu"}),
        ("4, 3", {"size": [9, 30], "kernel": [2, 3], "stride": [2, 1]}),
    )
    @harness.exhaustive
    def test_every_pass_is_within_the_bound_and_as_accurate_as_stated(self, form, fields):
        problem = harness.case(
            **{"in_channels": 70, "out_channels": 36, "padding": 1, "bias": True} | fields,
            numerics={"accumulate": "winograd"},
            patterns=["dyadic", "heavy_tailed"],
            checks=["forward", "gradients"],
        )
        self.assertIn(f"Winograd F({form}", harness.plan(problem, "cpu").method)
        self.check(problem, "cpu")
        arrays, cotangent = problem.make_arrays("normal"), harness.normal(problem.spec().out_shape)
        got, expected = (
            [problem.function(name)(arrays), problem.gradient_function(name)(arrays, cotangent)]
            for name in ("cpu", "reference")
        )
        for a, b in zip(*map(jax.tree.leaves, (got, expected)), strict=True):
            self.assertLess(np.linalg.norm(a - b), 3e-6 * np.linalg.norm(b))

    def test_it_needs_a_bound_of_its_own(self):
        x, w = spikes_and_identity()
        y = jaxconv.conv(x, w, numerics=WINOGRAD, implementation="cpu")
        self.assertTrue(is_within(y, x, w, WINOGRAD))
        self.assertFalse(is_within(y, x, w, Numerics()))

    def test_it_is_used_only_if_asked_and_where_it_pays(self):
        problem = harness.case(size=[30, 30], in_channels=32, out_channels=32)
        self.assertIn("direct", harness.plan(problem, None).method)
        problem = dataclasses.replace(problem, numerics={"accumulate": "winograd"})
        self.assertIn("Winograd", harness.plan(problem, None).method)
        for change in ({"stride": 2}, {"kernel": 5}, {"in_channels": 3}, {"size": [5, 5]}):
            self.assertIn(
                "direct", harness.plan(dataclasses.replace(problem, **change), None).method
            )


class BoundTest(commands.TestCase):
    @parameterized.parameters(*TEXTBOOK)
    def test_it_covers_the_textbook_s_kernels(self, tile):
        x, w = spikes_and_identity()
        for weights in (w, harness.normal(w.shape)):
            self.assertTrue(is_within(textbook_winograd(x, weights, tile), x, weights, WINOGRAD))

    def test_a_dropped_channel_is_outside_it(self):
        x, w = harness.normal((1, 18, 26, 64)), harness.normal((3, 3, 64, 8))
        self.assertFalse(is_within(textbook_winograd(x[..., 1:], w[:, :, 1:], 4), x, w, WINOGRAD))

    def test_it_is_the_usual_one_where_the_method_does_not_apply(self):
        x, w = spikes_and_identity()
        usual, same = (error_bound(x, w, stride=2, numerics=n) for n in (Numerics(), WINOGRAD))
        np.testing.assert_array_equal(usual, same)

    @parameterized.parameters(*harness.PURE_JAX)
    def test_elsewhere_it_means_fast_sums(self, implementation):
        x, w = spikes_and_identity()
        fast, same = (
            jaxconv.conv(x, w, numerics=n, implementation=implementation)
            for n in (Numerics(), WINOGRAD)
        )
        np.testing.assert_array_equal(fast, same)
        fast, same = (
            jaxconv.contract("nhwc,ijco", x, w, numerics=n) for n in (Numerics(), WINOGRAD)
        )
        np.testing.assert_array_equal(fast, same)

    def test_verify_passes_it_only_when_told(self):
        x, w = spikes_and_identity()
        for name, array in {"x": x, "w": w, "y": textbook_winograd(x, w, 4)}.items():
            np.save(self.folder / f"{name}.npy", array)
        files = [f"--{name}={self.folder / name}.npy" for name in "xwy"]
        self.assertEqual(self.run_cli("verify", *files)[0], 1)
        self.assertEqual(self.run_cli("verify", *files, "--accumulate=winograd")[0], 0)


if __name__ == "__main__":
    absltest.main()
