"""The portable elementary functions, and the float64 arithmetic and exact sums under them."""

import functools
import math
from unittest import mock

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jaxconv
from jaxconv.check import data
from jaxconv.numerics.portable import elementary, machines
from jaxconv.numerics.portable.double import Double
from jaxconv.numerics.portable.exact_sum import exact_sum
from jaxconv.oracle.elementary import FUNCTIONS
from jaxconv.testing import oracle

EXACT = jaxconv.Numerics(accumulate="exact")
BINARY = ("div", "pow", "rem")
SPECIAL = [0.0, np.inf, np.nan, 1, 0.5, 2, 3, 4097, 1e-45, 2e-38, 3.4e38]
SPECIAL = np.float32(SPECIAL + [-each for each in SPECIAL])
COUNT = 2**16


def portable(name):
    return jax.jit(jaxconv.with_numerics(getattr(lax, name, jnp.log2), EXACT))


def inputs(dtype, seed):
    """Every value of a half type. In float32: special pairs, usual values and any bits."""
    source = data.stream(seed)
    if dtype != "float32":
        every = np.arange(COUNT, dtype="uint16").view(dtype)
        return every[source.random_raw(COUNT).argsort()] if seed else every
    special = (np.tile if seed else np.repeat)(SPECIAL, len(SPECIAL))
    usual = harness.normal((COUNT // 2,), seed=seed, scale=4.0)
    anything = source.random_raw(COUNT // 2 - len(special)).astype("uint32").view("float32")
    return np.concatenate([special, usual, anything])


class FunctionsTest(harness.TestCase):
    @parameterized.product(name=list(FUNCTIONS), dtype=("float32", "float16", "bfloat16"))
    @harness.sampled(4)
    def test_it_is_the_rounded_float64_result(self, name, dtype):
        arrays = [inputs(dtype, seed) for seed in range(1 + (name in BINARY))]
        for device in harness.devices():
            actual = portable(name)(*jax.device_put(arrays, device))
            self.assert_bitwise(actual, oracle.elementary(name, *arrays))

    def test_a_shorter_series_would_fail(self):
        x = inputs("float32", 0)
        with mock.patch.object(elementary, "_EXPM1", elementary._EXPM1[:7]):
            self.assertNotEqual(portable("exp")(x).tobytes(), oracle.elementary("exp", x).tobytes())

    def test_powers_and_quotients_that_are_ties_round_to_even(self):
        self.assert_values(portable("pow")(np.float32([4097, 4099]), 2.0), [16785408, 16801800])
        quotients = portable("div")(np.float32([1, 3, 5]) * np.float32(2**-149), 2.0)
        self.assert_values(quotients, [0, 2**-148, 2**-148])

    def test_a_divisor_that_is_constant_or_broadcast_is_not_inverted(self):
        x, rows = harness.normal((64, 64)), harness.normal((64, 1), seed=1)
        divide = jax.jit(jaxconv.with_numerics(lambda x, rows: (x / 3, x / rows), EXACT))
        for actual, divisor in zip(divide(x, rows), (np.float32(3), rows), strict=True):
            self.assert_bitwise(actual, x / divisor)


class Float64Test(harness.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.enable_x64())

    @parameterized.parameters("add", "multiply", "divide", "sqrt")
    def test_the_integer_operations_are_ieee(self, name):
        source, near = data.stream(0), np.float64(harness.normal((4096,))) / 3
        anything, tiny = source.random_raw((2, 4096)).view("float64"), 2.0**-1040 * near
        close = -near * (1 + np.ldexp(near[::-1], -np.arange(4096) % 60 - 60))
        special = np.meshgrid(*[np.float64(SPECIAL)] * 2)
        pairs = (anything, (near, close), (tiny, tiny[::-1]), (tiny, near), special)
        arrays = [np.concatenate([np.ravel(pair[i]) for pair in pairs]) for i in (0, 1)]
        arrays = arrays[: 1 if name == "sqrt" else 2]
        actual = jax.jit(getattr(machines.Integers(), name))(*(a.view("int64") for a in arrays))
        with np.errstate(all="ignore"):
            results = np.asarray(actual).view("float64"), getattr(np, name)(*arrays)
        self.assert_bitwise(*(oracle.store(each, "float64") for each in results))

    def unrounded(self, machine, x):
        def function(x):
            x = Double.of(x, machine())
            return ((x / 3 + 0.1 + 0.2) * 0.3 * 0.7 + x * x) / abs(x).sqrt() + elementary.exp(x)

        return np.asarray(jax.jit(lambda x: function(x).to("float64"))(x))

    @harness.exhaustive
    def test_the_hardware_has_their_bits_before_any_rounding_to_float32(self):
        x = harness.normal((4096,))
        for device in harness.devices():
            actual = self.unrounded(machines.Hardware, jax.device_put(x, device))
            self.assert_bitwise(actual, self.unrounded(machines.Integers, x))

    def test_it_would_not_if_the_compiler_saw_the_zero(self):
        x = harness.normal((4096,))
        guarded = self.unrounded(machines.Hardware, x)
        with mock.patch.object(lax, "optimization_barrier", lambda zero: zero):
            self.assertNotEqual(self.unrounded(machines.Hardware, x).tobytes(), guarded.tobytes())

    def test_exact_sums_are_python_s(self):
        terms = np.float64(harness.normal((400, 9)))
        terms = np.ldexp(terms, (data.stream(0).random_raw(terms.shape) % 600).astype(int) - 300)
        terms[::2, 1], terms[::4, 2:] = -terms[::2, 0], 0
        for row, last in zip(terms[1::2], (0, 2.0**-200, -(2.0**-200)), strict=False):
            row[:] = 1, 2**-53, last, *[0] * 6

        def sums(terms):
            add_up = functools.partial(jnp.sum, axis=1)
            return exact_sum(add_up, Double.of(terms, machines.Integers())).to("float64")

        self.assert_bitwise(jax.jit(sums)(terms), np.array(list(map(math.fsum, terms))) + 0.0)


if __name__ == "__main__":
    absltest.main()
