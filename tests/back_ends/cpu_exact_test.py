"""The CPU kernel for exact sums has the oracle's bits, also where float64 sums would not."""

import dataclasses
from unittest import mock

import harness
import jax
import numpy as np
import random_cases
from absl.testing import absltest, parameterized

import jaxconv
from jaxconv.check import data
from jaxconv.cpu import runtime
from jaxconv.cpu.exact import kernel
from jaxconv.cpu.exact.wide_sum import DOUBLE
from jaxconv.testing import oracle

EXACT = jaxconv.Numerics(accumulate="exact")
KINDS = (random_cases.random_case,) * 2 + (random_cases.random_transposed_case,)
# With a last term of each sign, these lie just to either side of a tie, or on a subnormal one.
NEAR_TIES = np.float32(
    [
        [1, 2**-24, 2**-80],
        [1 + 2**-23, 2**-24, 2**-140],
        [2**-149, 0, 2**-149],
        [3.4028235e38, 2.0**103, 2**-20],
        [1e30, -1e30, 1e-40],
    ]
)


def random_layer(seed):
    pick = random_cases.picker(seed)
    return dataclasses.replace(
        KINDS[seed % 3](seed),
        dtype=pick("float32", "float32", "bfloat16", "float16"),
        bias=False,
        residual=False,
        norm=False,
        activation="none",
        numerics={
            "accumulate": "exact",
            "operands": pick(None, None, "tf32", "bfloat16"),
            "round_sum": pick(None, None, "bfloat16", "float16", "xf32"),
            "out_dtype": "float32",
        },
        patterns=[pick(*data.PATTERNS), pick(*data.EXTREME_PATTERNS)],
        checks=["forward", "gradients"],
    )


@harness.needs_cpu_kernels
class ExactKernelTest(harness.TestCase):
    def near_ties(self, **changes):
        """Returns the kernel's results and the oracle's."""
        w = np.float32([[[1, 1, 0.5, 1.5], [1, 1, 0.5, 1.5], [1, -1, 1, 0]]])
        options = {"numerics": dataclasses.replace(EXACT, **changes)}
        x = np.concatenate([NEAR_TIES, -NEAR_TIES])[None]
        return jaxconv.conv(x, w, implementation="cpu", **options), oracle.conv(x, w, **options)

    @parameterized.parameters([n for n in range(24) if random_layer(n).flops < 10**5])
    @harness.sampled(8)
    def test_a_random_layer(self, seed):
        self.check(random_layer(seed), "cpu")

    @parameterized.parameters(None, "bfloat16", "xf32")
    def test_sums_that_float64_would_round_to_a_tie(self, round_sum):
        self.assert_bitwise(*self.near_ties(round_sum=round_sum))

    def test_a_half_precision_sum_just_too_wide_for_float64(self):
        x = np.array(
            [[[2.0**e, 2.0 ** (e - 24), 2.0 ** (e - n)] for e in (0, 40) for n in range(44, 60)]]
        )
        x, w = x.astype("bfloat16"), np.array([[[1, 1], [1, 1], [1, 2**-3]]], "bfloat16")
        numerics = dataclasses.replace(EXACT, out_dtype="float32")
        self.assert_bitwise(
            jaxconv.conv(x, w, numerics=numerics), oracle.conv(x, w, numerics=numerics)
        )

    def test_contractions_use_it_unless_they_are_exported(self):
        function = jax.jit(lambda a: jaxconv.contract("ik,jk->ij", a, a, numerics=EXACT))
        a = harness.normal((5, 9))
        self.assertIn("@jaxconv_cpu_", function.lower(a).as_text())
        self.assert_bitwise(jax.export.export(function)(a).call(a), function(a))

    def test_those_sums_are_wrong_without_the_error_bound(self):
        self.addCleanup(runtime._registered.cache_clear)
        runtime._registered.cache_clear()
        with mock.patch.object(kernel._Task, "_error", lambda task, *_: task.f.typed(0, DOUBLE)):
            actual, expected = self.near_ties()
        self.assertNotEqual(np.asarray(actual).tobytes(), expected.tobytes())

    @parameterized.parameters(
        {"size": [20, 30], "in_channels": 50, "out_channels": 100, "samples": 16},
        {"size": [900], "in_channels": 401, "kernel": 1, "out_channels": 5, "samples": 16},
        {"size": [700], "in_channels": 6, "out_channels": 6, "groups": 6, "kernel": 9},
    )
    @harness.sampled(3)
    def test_many_tasks_and_chunks(self, **fields):
        options = {"patterns": ["normal"], "checks": ["forward", "gradients"], "padding": "same"}
        self.check(harness.case(**fields, **options, numerics={"accumulate": "exact"}), "cpu")

    @parameterized.parameters(
        {"size": [5], "kernel": 2, "padding": [[0, 1]], "padding_mode": "reflect"},
        {"size": [30], "dtype": "bfloat16", "operands": "float8_e4m3fn", "round_sum": "float16"},
    )
    def test_one_copy_in_the_padding_and_sums_with_no_error(self, **keys):
        options = {"patterns": ["normal"], "checks": ["forward", "gradients"]}
        self.check(harness.case(size=[5], **options).changed(accumulate="exact", **keys), "cpu")

    def test_an_output_in_several_tiles(self):
        x, w = harness.normal((2, 40, 3)), harness.normal((3, 3, 7), seed=1)
        with mock.patch("jaxconv.xla.workspace.DEFAULT", 0):
            self.assertEqual(jaxconv.explain(x, w, numerics=EXACT).plan.tile, (1, 1, 1))
            actual = jaxconv.conv(x, w, padding=1, numerics=EXACT)
        self.assert_bitwise(actual, oracle.conv(x, w, padding=1, numerics=EXACT))

    def test_it_is_the_default_in_all_three_passes(self):
        def both(x, w):
            y, pull_back = jax.vjp(lambda x, w: jaxconv.conv(x, w, numerics=EXACT), x, w)
            return y, pull_back(y)

        text = jax.jit(both).lower(harness.normal((1, 9, 4)), harness.normal((3, 4, 4))).as_text()
        self.assertEqual(text.count("custom_call @jaxconv_cpu_"), 3)


if __name__ == "__main__":
    absltest.main()
