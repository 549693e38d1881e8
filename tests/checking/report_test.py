"""`ValidationReport` and `assert_matches_reference`, on the host and through JAX."""

import dataclasses
import tracemalloc
from unittest import mock

import harness
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from absl.testing import absltest, parameterized

from jaxconv.check import elements, report, scanning
from jaxconv.spec import formats
from jaxconv.testing import ValidationReport, assert_matches_reference

TOLERANCES = {
    "explicit": ValidationReport.check,
    "derived": lambda *arguments, **options: ValidationReport.check_by_accumulations(
        *arguments, 0, **options
    ),
}
each_tolerance = parameterized.named_parameters(TOLERANCES.items())


def strided(shape, strides, filler):
    """Values from 1 to 100, with `filler` in the memory between them."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    view = np.lib.stride_tricks.as_strided(
        np.full(span, filler, np.float32), shape, [4 * stride for stride in strides]
    )
    view[...] = (np.arange(view.size) % 100 + 1).reshape(shape)
    return view


TENSORS = (
    ((52, 152, 224), (152 * 224, 224, 1)),
    ((72, 1, 49, 2, 4, 5), (1, 72, 72, 3528, 7056, 28224)),
    ((), ()),
    ((12, 34, 43, 21), (41, 1, 43210, 1831)),
)


class ComposableKernelTest(parameterized.TestCase):
    @each_tolerance
    def test_equal_tensors_pass_and_planted_values_are_counted(self, check):
        for (shape, strides), planted in zip(TENSORS, (3, 2, 1, 2), strict=True):
            actual, expected = strided(shape, strides, np.nan), strided(shape, strides, -7)
            results = ValidationReport()
            self.assertTrue(check(results, "equal", actual, expected))
            places = [index for index in (0, 12345, 999999) if index < actual.size]
            actual.flat[places] = 1000
            self.assertFalse(check(results, "planted", actual, expected))
            (error,) = results.errors
            self.assertEqual((error.wrong_elements, error.total_elements), (planted, actual.size))
            self.assertCountEqual(
                [each.at for each in error.worst], [np.unravel_index(i, shape) for i in places]
            )

    @each_tolerance
    def test_two_tensors_of_zeros_fail(self, check):
        results, zeros = ValidationReport(), np.zeros((3, 4), np.float16)
        self.assertFalse(check(results, "zeros", zeros, -zeros))
        self.assertTrue(check(results, "allowed", zeros, zeros, allow_all_zero=True))
        (error,) = results.errors
        self.assertEqual((error.wrong_elements, error.both_all_zero), (0, True))

    @each_tolerance
    @harness.sampled(2)
    def test_one_report_lists_only_the_failures_in_order(self, check):
        actual, expected = (
            np.tile(np.arange(period).astype("bfloat16"), 480_000)[:47_308_834]
            for period in (100, 101)
        )
        results, octets = ValidationReport(), np.arange(999).astype(np.uint8)
        tracemalloc.start()
        check(results, "bfloat16", actual, expected)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        check(results, "uint8", octets, octets.copy())
        check(results, "int32", *(np.full(482_800, value, np.int32) for value in (1, 555)))
        self.assertEqual(
            [(e.name, e.wrong_elements, e.total_elements, e.max_error) for e in results.errors],
            [("bfloat16", 46_840_334, 47_308_834, 100), ("int32", 482_800, 482_800, 554)],
        )
        self.assertLess(peak, actual.nbytes / 8)

    @parameterized.parameters({}, {"n": 0})
    def test_a_failed_match_names_each_tensor(self, **options):
        expected = {"y": np.arange(8.0), "grads": [np.ones(4), np.ones(2, np.int32)]}
        actual = jax.tree.map(np.copy, expected)
        assert_matches_reference(actual, expected, **options)
        actual["y"][2:4], actual["grads"][1][1] = (5, 3.5), 9
        with self.assertRaises(AssertionError) as caught:
            assert_matches_reference(actual, expected, **options)
        self.assertEqual(
            str(caught.exception).splitlines(),
            [
                "2 of 3 tensors failed to match the reference",
                "  grads.1: 1 of 2 elements wrong (50.00%), largest error 8 at (1,)",
                "  y: 2 of 8 elements wrong (25.00%), largest error 3 at (2,)",
            ],
        )

    def test_the_derived_tolerance(self):
        """rtol is 10 * 2**-11, and atol is 4 times that."""
        expected, results = np.float16([4, 1, 1]), ValidationReport()
        actual = expected + np.float16([0, 25 * 2**-10, 26 * 2**-10])
        results.check_by_accumulations("half", actual, expected, 10)
        results.check_by_accumulations("single", actual, expected, 10, accumulator="float32")
        results.check_by_accumulations("coarse", actual, expected, 0, compute="float8_e5m2")
        results.check_by_accumulations("integers", np.int32([10**6]), np.int32([10**6 + 1]), 10**9)
        self.assertEqual(
            [(error.name, error.wrong_elements) for error in results.errors],
            [("half", 1), ("single", 2), ("integers", 1)],
        )


def on_device(array):
    with jax.enable_x64():
        return jax.device_put(array)


both_ways = parameterized.named_parameters(("numpy", np.asarray), ("jax", on_device))


class ChecksTest(harness.TestCase):
    def setUp(self):
        super().setUp()
        # What an accelerator's arrays get, even on a CPU.
        self.enter_context(mock.patch.object(scanning, "_stays_in_jax", lambda _: True))

    def test_fields(self):
        results, values = ValidationReport(), np.arange(12.0).reshape(3, 4)
        wrong = values.copy()
        wrong[0, 1], wrong[2, 3] = 1.5, 14
        self.assertFalse(results.check("first", wrong, values))
        self.assertTrue(results.check("loose", wrong, values, atol=np.abs(wrong - values), rtol=0))
        (first,) = results.errors
        self.assertEqual(dataclasses.astuple(first), ("first", 2, 12, 3.0, False, (2, 3), None))
        self.assertEqual(first.worst, (((2, 3), 14, 11), ((0, 1), 1.5, 1)))
        with self.assertRaisesRegex(AssertionError, r"1 of 2 checks failed\n.*2 of 12 .*16.67%"):
            results.raise_if_failed()

    @both_ways
    def test_what_never_passes_by_default(self, put):
        for actual, expected in (
            ([np.nan], [np.nan]),
            ([1.0], [np.inf]),
            ([np.inf], [np.inf]),
            ([complex(1, np.nan)], [1 + 0j]),
            (np.ones((2, 1)), np.ones((2, 2))),
            (np.ones(2, "float16"), np.ones(2, "float32")),
            ([0.0], [0.0]),
        ):
            results, pair = ValidationReport(), [put(np.array(each)) for each in (actual, expected)]
            results.check("tolerance", *pair, rtol=1e9, atol=np.inf)
            results.check_by_accumulations("accumulations", *pair, 10**9)
            results.check_ulps("ulps", *pair, 2**64)
            results.check_nmse("nmse", *pair, 1e9)
            self.assertLen(results.errors, 4, (actual, expected))

    @both_ways
    def test_callers_can_allow_matching_nonfinite_values(self, put):
        results, odd = ValidationReport(), put(np.array([np.nan, np.inf]))
        self.assertTrue(results.check("same", odd, odd, allow_nonfinite=True))
        self.assertTrue(results.check_ulps("same", odd, odd, allow_nonfinite=True))
        self.assertFalse(results.check("other", put(-np.asarray(odd)), odd, allow_nonfinite=True))

    @both_ways
    @harness.exhaustive
    def test_neighbours_differ_in_every_dtype(self, put):
        """The smallest subnormal against zero, or two integers beyond 2**53."""
        names = [*formats.DTYPES, "int64", "uint64", "bool"]
        for dtype in map(np.dtype, names):
            if dtype.name == formats.E8M0:  # It has no zero.
                low, high = 2.0**-127, 2.0**-126
            elif elements.is_float(dtype):
                low, high = 0, ml_dtypes.finfo(dtype).smallest_subnormal
            else:
                high = 1 if dtype.kind == "b" else ml_dtypes.iinfo(dtype).max
                low = high - 1
            actual, expected = (put(np.array([1, each], dtype)) for each in (low, high))
            results = ValidationReport()
            results.check("tolerance", actual, expected, rtol=0, atol=0)
            results.check_bitwise("bitwise", actual, expected)
            self.assertTrue(results.check_ulps("ulps", actual, expected, 1), dtype)
            results.check_ulps("ulps", actual, expected, 0)
            self.assertEqual([error.worst_index for error in results.errors], [(1,)] * 3, dtype)

    @both_ways
    def test_zeros_of_either_sign(self, put):
        results, tiny = ValidationReport(), 2.0**-24
        plus, minus = put(np.float16([0, tiny])), put(np.float16([-0.0, -tiny]))
        results.check_bitwise("bits", plus, minus)
        results.check_ulps("one", plus, minus, 1)
        results.check_ulps("two", plus, minus, 2)
        self.assertEqual([error.wrong_elements for error in results.errors], [2, 1])
        nan = put(np.array([np.nan]))
        self.assertTrue(results.check_bitwise("nan", nan, nan))

    @both_ways
    def test_nmse(self, put):
        for scale in (1, 1e300):
            results = ValidationReport()
            pair = put(np.array([3, 4.5]) * scale), put(np.array([3, 4.0]) * scale)
            self.assertTrue(results.check_nmse("loose", *pair, 0.0101))
            self.assertFalse(results.check_nmse("tight", *pair, 0.0099))
            self.assertRegex(str(results), r"1 of 2 elements.*\(1,\); the NMSE is 0.01, over")

    @both_ways
    def test_empty_and_rank_zero(self, put):
        results, empty = ValidationReport(), put(np.ones((3, 0)))
        for check in (results.check, results.check_bitwise, results.check_ulps, results.check_nmse):
            self.assertTrue(check("empty", empty, empty))
            self.assertFalse(check("other", empty, put(np.ones((0, 3)))))
            self.assertFalse(check("scalar", put(np.float32(1)), put(np.float32(2))))
            self.assertEqual(results.errors[-1].worst_index, ())

    def test_blocks_of_a_device_array_against_a_host_array(self):
        expected = np.arange(1, 71, dtype=">f4").reshape(2, 7, 5)
        actual = jnp.asarray(expected.astype("f4")).at[1, 6, 4].add(3).at[0, 3].add(1)
        results, atol = ValidationReport(), jnp.array([2.0, 0, 0, 0, 0])
        with mock.patch.object(scanning, "_DEVICE_BLOCK", 16):
            results.check("blocks", actual, expected, rtol=0, atol=atol)
        self.assertEqual(
            [each.at for each in results.errors[0].worst],
            [(1, 6, 4), (0, 3, 1), (0, 3, 2), (0, 3, 3), (0, 3, 4)],
        )

    @parameterized.parameters("bfloat16", "float8_e4m3fn")
    def test_device_memory_does_not_grow_with_the_arrays(self, dtype):
        def temporary_bytes(rows):
            array, scalar = jax.ShapeDtypeStruct((rows, 2**10), dtype), np.zeros(())
            summary = report._summariser(elements.by_tolerance, nonfinite=False)
            with jax.enable_x64():
                arguments = summary, (2**10, 2**10), (0, 0), array, array, scalar, scalar
                compiled = scanning._on_device.lower(*arguments).compile()
            return compiled.memory_analysis().temp_size_in_bytes

        self.assertEqual(temporary_bytes(2**12), temporary_bytes(2**20))

    @parameterized.parameters(
        ({"atol": -1}, ValueError, "atol=-1 is negative"),
        ({"atol": np.ones((2, 3))}, ValueError, r"atol has shape \(2, 3\)"),
        ({"atol": {"b": 1}}, ValueError, "a tree like"),
        ({"ulps": 1.5}, TypeError, "ulps=1.5"),
        ({"n": -1}, ValueError, "n=-1"),
        ({"n": 1, "compute": "half precision"}, TypeError, "compute='half precision'"),
        ({"ulps": 1, "rtol": 0}, ValueError, "ulps and rtol ask for different checks"),
        ({"actual": {"a": np.array(["1"] * 3)}}, TypeError, "actual has dtype <U1"),
        ({"actual": {"b": np.ones(3)}}, AssertionError, r"Missing: \['a'\]. Unexpected: \['b'\]"),
        ({"actual": {}, "expected": {}}, AssertionError, "nothing was compared"),
        ({"actual": {"a": np.full(3, 1.01)}, "atol": {"a": 0}}, AssertionError, "a: 3 of 3"),
        ({"actual": {"a": np.full(3, 1.0001)}, "bitwise": True}, AssertionError, "a: 3 of 3"),
    )
    def test_errors(self, changes, error, message):
        tree = {"a": np.ones(3)}
        with self.assertRaisesRegex(error, message):
            assert_matches_reference(**{"actual": tree, "expected": tree} | changes)


if __name__ == "__main__":
    absltest.main()
