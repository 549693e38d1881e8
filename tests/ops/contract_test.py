"""`contract`, against scalar loops that are written out here."""

import functools
import operator

import harness
import jax
import jax.numpy as jnp
import numpy as np
import scalar
from absl.testing import absltest, parameterized

import jaxconv
from jaxconv import Numerics
from jaxconv.check import data
from jaxconv.testing import oracle

FAST, EXACT, SEQUENTIAL = (Numerics(accumulate=mode) for mode in ("fast", "exact", "sequential"))
FP8_FAMILIES = (("float8_e4m3fn", "float8_e5m2"), ("float8_e4m3fnuz", "float8_e5m2fnuz"))


def dyadic(*shape, dtype="float32"):
    return harness.dyadic(shape, dtype)


def loop(shape, summed, term, add=sum):
    """Returns an array of `add` over term(*output index, *summed index)."""
    return np.reshape(
        [add([term(*i, *k) for k in np.ndindex(summed)]) for i in np.ndindex(shape)], shape
    )


class ContractTestCase(harness.TestCase):
    def expect(self, expected, *arguments, **options):
        """Returns the results of every backend, and of the oracle."""
        np.testing.assert_array_equal(oracle.contract(*arguments, **options), expected)
        for device in harness.devices():
            with jax.default_device(device):
                np.testing.assert_array_equal(
                    np.asarray(jaxconv.contract(*arguments, **options)), expected
                )
        self.assertEqual(
            jax.eval_shape(lambda: jaxconv.contract(*arguments, **options)).shape,
            np.shape(expected),
        )


@harness.sampled(2)
class IndexTest(ContractTestCase):
    @parameterized.parameters("fast", "exact", "sequential")
    def test_free_batch_and_summed_indices(self, accumulate):
        a, b, c = dyadic(3, 2, 4, 2, 5), dyadic(5, 3, 2, 3), dyadic(3, 4, 2, 2)
        sums = loop(c.shape, (3, 5), lambda j, i, n, h, k, m: a[k, n, i, h, m] * b[m, j, n, k])
        numerics = Numerics(accumulate=accumulate)
        self.expect(
            1.5 * sums - 2 * c, "knihm,mjnk->jinh", a, b, c, alpha=1.5, beta=-2, numerics=numerics
        )

    @parameterized.parameters(
        ("ik,kj", (2, 3), (3, 4)),
        ("Ba, ab", (2, 3), (3, 4)),
        ("i,i->", (3,), (3,)),
        ("i,j->ji", (2,), (3,)),
        (",i->i", (), (3,)),
        ("ij,k->k", (2, 3), (4,)),
        ("...ik,...kj", (2, 1, 2, 3), (4, 3, 2)),
        ("i...,...->i", (2, 3), (3,)),
        ("ik,kj->ij", (2, 0), (0, 3)),
        ("ik,kj->ij", (0, 2), (2, 3)),
    )
    def test_subscripts_mean_what_einsums_do(self, subscripts, a_shape, b_shape):
        a, b = dyadic(*a_shape), dyadic(*b_shape)
        self.expect(jnp.einsum(subscripts, a, b), subscripts, a, b)
        ours, theirs = (
            jax.jit(jax.grad(lambda a, b, op=op: (op(subscripts, a, b) ** 2).sum(), (0, 1)))(a, b)
            for op in (jaxconv.contract, jnp.einsum)
        )
        jax.tree.map(self.assert_values, ours, theirs)

    @parameterized.product(conjugate_a=[False, True], conjugate_b=[False, True])
    def test_conjugates(self, **flags):
        a, b = dyadic(2, 3, dtype="complex64"), dyadic(3, 4, dtype="complex64")
        left, right = (complex.conjugate if flag else complex for flag in flags.values())
        expected = loop(
            (2, 4), (3,), lambda i, j, k: left(complex(a[i, k])) * right(complex(b[k, j]))
        )
        self.expect((1 + 2j) * expected, "ik,kj->ij", a, b, alpha=1 + 2j, **flags)

    @parameterized.parameters(("k", ""), ("", "m"), ("km", "k"), ("m", "mk"))
    def test_mirrored_indices(self, mirror_a, mirror_b):
        a, b = dyadic(2, 3, 4), dyadic(4, 5, 3)

        def term(i, j, k, m):
            (ak, am), (bk, bm) = (
                (2 - k if "k" in each else k, 3 - m if "m" in each else m)
                for each in (mirror_a, mirror_b)
            )
            return a[i, ak, am] * b[bm, j, bk]

        self.expect(
            loop((2, 5), (3, 4), term), "ikm,mjk->ij", a, b, mirror_a=mirror_a, mirror_b=mirror_b
        )

    @parameterized.product(swapped=[False, True], mirrored=[False, True])
    def test_either_operand_can_be_a_window(self, swapped, mirrored):
        signal, taps = dyadic(11, 2), dyadic(3, 2, 4)

        def term(h, o, r, c):
            place = 2 * h + 3 * (2 - r if mirrored else r) - 4
            return (signal[place, c] if 0 <= place < 11 else 0) * taps[r, c, o]

        arguments = (
            ("rco,(r+h)c->ho", taps, signal) if swapped else ("(h+r)c,rco->ho", signal, taps)
        )
        mirror = {"mirror_b" if swapped else "mirror_a": "r" * mirrored}
        self.expect(
            loop((5, 4), (3, 2), term), *arguments, stride=2, dilation=3, padding=(4, 1), **mirror
        )

    def test_both_operands_can_be_windows(self):
        a, b = dyadic(6, 2), dyadic(3, 7)
        expected = loop((4, 3), (3, 2), lambda h, w, r, s: a[h + r, s] * b[r, 2 * w + s])
        self.expect(expected, "(h+r)s,r(w+s)->hw", a, b, stride=[1, 2])

    @parameterized.parameters(
        ("n(h+r)(w+s)c,rsco->nhwo", "channels_last", "channels_last"),
        ("n(h+r)(w+s)c,ocrs->nhwo", "channels_last", "channels_first"),
        ("nc(h+r)(w+s),rsco->nohw", "channels_first", "channels_last"),
        ("nc(h+r)(w+s),ocrs->nohw", "channels_first", "channels_first"),
    )
    def test_a_windowed_contraction_equals_conv(self, subscripts, layout, weight_layout):
        x, w = harness.normal((2, 7, 8, 3)), harness.normal((3, 2, 3, 4))
        options = {
            "stride": (2, 1),
            "dilation": (1, 3),
            "padding": [(2, 1), (0, 3)],
            "numerics": EXACT,
        }
        x = np.moveaxis(x, -1, 1) if layout == "channels_first" else x
        w = w.transpose(3, 2, 0, 1) if weight_layout == "channels_first" else w
        packed = jaxconv.pack_weights(w, layout=weight_layout)
        y = jaxconv.contract(subscripts, x, w, **options)
        self.assert_bitwise(y, jaxconv.conv(x, packed, layout=layout, **options))
        self.assert_bitwise(y, oracle.conv(x, packed, layout=layout, **options))

    @parameterized.parameters(1, 2, 6, 7, 59, 10**12)
    def test_every_nth_output(self, every):
        a, b, c = dyadic(2, 3, 4, 5), dyadic(4, 2, 4), dyadic(3, 2, 4, 5)
        sums = loop(c.shape, (4,), lambda i, n, j, h, k: a[n, i, k, h] * b[k, n, j])
        self.expect((sums + 2 * c).ravel()[::every], "nikh,knj->injh", a, b, c, beta=2, every=every)

    @parameterized.parameters(8, 13)
    def test_every_nth_output_takes_an_nth_of_the_multiplications(self, every):
        def flops(every):
            shape = jax.ShapeDtypeStruct((512, 512), "float32")
            text = (
                jax.jit(functools.partial(jaxconv.contract, "ik,kj->ij", every=every))
                .lower(shape, shape)
                .as_text()
            )
            (result,) = (
                line.split("-> tensor<")[1] for line in text.splitlines() if "dot_general" in line
            )
            return np.prod([int(size) for size in result.split("x")[:-1]])

        self.assertBetween(flops(every) * every / flops(None), 1, 1.1)


@harness.sampled(2)
class ScalarsTest(ContractTestCase):
    a, b, c = dyadic(2, 3), dyadic(3, 4), dyadic(2, 4)
    product = loop((2, 4), (3,), lambda i, j, k, a=a, b=b: a[i, k] * b[k, j])

    def calls(self, *arrays, numerics=FAST, **scalars):
        call = functools.partial(jaxconv.contract, "ik,kj->ij", *arrays, numerics=numerics)
        return [lambda: call(**scalars), lambda: np.asarray(jax.jit(call)(**scalars))]

    @parameterized.parameters([(FAST,), (EXACT,)])
    def test_a_zero_alpha_never_reads_a_or_b(self, numerics):
        for a, b in ((self.a * np.nan, self.b), (None, self.b), (None, None)):
            for call in self.calls(a, b, self.c, alpha=0.0, beta=3.0, numerics=numerics):
                self.assert_values(call(), 3 * self.c)

    def test_a_zero_beta_never_reads_c(self):
        for c in (self.c * np.nan, None):
            for call in self.calls(self.a, self.b, c, alpha=2, beta=0):
                self.assert_values(call(), 2 * self.product)
        for call in self.calls(None, None, self.c * np.nan, alpha=0, beta=0):
            self.assert_values(call(), 0 * self.c)

    def test_a_zero_scalar_keeps_nans_out_of_the_gradients(self):
        def loss(a, b, c, alpha, beta):
            return jaxconv.contract("ik,kj->ij", a, b, c, alpha=alpha, beta=beta).sum()

        for gradient in jax.jit(jax.grad(loss, (0, 1, 2)))(
            self.a * np.nan, self.b * np.nan, self.c * np.nan, 0.0, 0.0
        ):
            self.assertFalse(gradient.any())

    def test_a_subnormal_alpha_is_not_zero(self):
        alpha = np.float32(2.0**-140)
        for call in self.calls(self.a, self.b, alpha=alpha, numerics=SEQUENTIAL):
            self.assert_values(call(), self.product * alpha)

    @parameterized.parameters(
        ("a", "a is None, but alpha=2"),
        ("b", "b is None"),
        ("ab", "a and b are None"),
        ("c", "c is None, but beta=1"),
    )
    def test_a_missing_array_is_named(self, missing, message):
        arrays = [None if name in missing else getattr(self, name) for name in "abc"]
        for call in self.calls(*arrays, alpha=2, beta=1):
            with self.assertRaisesRegex(Exception, message):
                call()

    def test_scaling_and_adding_are_two_roundings(self):
        a = np.full((64,), 1 + 2**-12, np.float32)
        self.expect(0 * a, "i,->i", a, np.float32(1), -(a * a), alpha=a[0], beta=1)
        self.expect(0 * a, "i,->i", -(a * a), np.float32(1), a, beta=a[0])


@harness.sampled(2)
class TypeTableTest(ContractTestCase):
    def operands(self, a, b, c, pattern="normal"):
        source = data.stream(1)
        return [
            data.make(pattern, shape, dtype, source)
            for shape, dtype in (((3, 9), a), ((9, 4), b), ((3, 4), c))
        ]

    def scalar_result(self, a, b, c, accumulate, accumulator):
        """Returns 1.5 * a @ b - 0.75 * c, before it is stored."""
        wide = "float64" if accumulator == "float64" else "float32"
        add = functools.partial(scalar.total, accumulate=accumulate, dtype=accumulator)
        sums = loop(c.shape, (9,), lambda i, j, k: (float(a[i, k]), float(b[k, j])), add)
        return np.vectorize(
            lambda total, c: scalar.add(
                scalar.multiply(total, 1.5, wide), scalar.multiply(c, -0.75, wide), wide
            )
        )(sums, c.astype(float))

    def check_row(self, a, b, accumulator, d, modes):
        for accumulate in modes:
            arrays = self.operands(a, b, d, "dyadic" if accumulate == "fast" else "normal")
            expected = scalar.store(self.scalar_result(*arrays, accumulate, accumulator), d)
            numerics = Numerics(accumulate=accumulate, accumulator=accumulator, out_dtype=d)
            with jax.enable_x64(a == "float64"):
                y = jaxconv.contract("ik,kj->ij", *arrays, alpha=1.5, beta=-0.75, numerics=numerics)
                self.assertEqual(y.dtype, d)
                self.assert_values(y, expected)

    @parameterized.parameters("float32", "float64")
    def test_wide_floats(self, dtype):
        self.check_row(dtype, dtype, dtype, dtype, ["fast", "sequential", "exact"])

    @parameterized.product(
        dtype=["float16", "bfloat16"], half_sum=[False, True], half_result=[False, True]
    )
    def test_half_precision(self, dtype, half_sum, half_result):
        accumulator, d = (dtype if half else "float32" for half in (half_sum, half_result))
        modes = ["sequential"] if half_sum else ["sequential", "fast"]
        self.check_row(dtype, dtype, accumulator, d, modes)

    @parameterized.parameters(
        (a, b, family) for family in FP8_FAMILIES for a in family for b in family
    )
    @harness.sampled(6)
    def test_fp8(self, a, b, family):
        for d in (*family, "float16", "float32"):
            self.check_row(a, b, "float32", d, ["fast"])
        self.check_row(a, b, "float32", a, ["sequential"])

    @parameterized.parameters(*FP8_FAMILIES)
    def test_stochastic_fp8(self, d, other):
        arrays, key = self.operands(d, other, d, "dyadic"), jax.random.key(2)
        unrounded = self.scalar_result(*arrays, "exact", "float32").astype(np.float32)
        expected = jaxconv.round_to(unrounded, d, rounding="stochastic", key=key)
        self.assertTrue((expected != jaxconv.round_to(unrounded, d)).any())
        options = {
            "alpha": 1.5,
            "beta": -0.75,
            "key": key,
            "numerics": Numerics(out_dtype=d, rounding="stochastic"),
        }
        self.assert_values(jaxconv.contract("ik,kj->ij", *arrays, **options), expected)
        self.assert_values(
            jaxconv.contract("ik,kj->ij", *arrays, **options, every=5), expected.ravel()[::5]
        )

    @parameterized.parameters("fast", "sequential")
    def test_xf32_operands(self, accumulate):
        a, b, c = self.operands(*["float32"] * 3, "dyadic" if accumulate == "fast" else "normal")
        clean = [(each.view(np.uint32) >> 13 << 13).view(np.float32) for each in (a, b)]
        dirty = [(each.view(np.uint32) | 0x1FFF).view(np.float32) for each in (a, b)]
        expected = self.scalar_result(*clean, c, accumulate, "float32")
        self.expect(
            expected,
            "ik,kj->ij",
            *dirty,
            c,
            alpha=1.5,
            beta=-0.75,
            numerics=Numerics("xf32", accumulate),
        )

    @parameterized.product(dtype=["complex64", "complex128"], accumulate=["fast", "sequential"])
    def test_complex(self, dtype, accumulate):
        a, b, c = self.operands(dtype, dtype, dtype, "dyadic" if accumulate == "fast" else "normal")

        def times(x, y):  # NumPy's real scalars round each step, and fuse none.
            return np.dtype(dtype).type(
                complex(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)
            )

        sums = loop(
            (3, 4),
            (9,),
            lambda i, j, k: times(a[i, k], b[k, j]),
            functools.partial(functools.reduce, operator.add),
        )
        alpha, beta = np.array([1.5 - 0.5j, 0.25j], dtype)
        expected = loop((3, 4), (), lambda i, j: times(sums[i, j], alpha) + times(c[i, j], beta))
        with jax.enable_x64(dtype == "complex128"):
            self.expect(
                expected,
                "ik,kj->ij",
                a,
                b,
                c,
                alpha=alpha,
                beta=beta,
                numerics=Numerics(accumulate=accumulate),
            )

    @parameterized.product(
        [
            {"dtype": "int8", "packed": False},
            {"dtype": "int32", "packed": False},
            {"dtype": "int32", "packed": True},
        ],
        accumulate=["fast", "exact"],
    )
    def test_integers_wrap(self, dtype, packed, accumulate):
        a, b, c = self.operands(dtype, dtype, "int32", "random_bits")

        def lanes(word):
            return (
                [
                    (int(word) >> shift) % 256 - 256 * (int(word) >> shift + 7 & 1)
                    for shift in (0, 8, 16, 24)
                ]
                if packed
                else [int(word)]
            )

        def wrapped(terms):
            return (70_001 * sum(terms) + 2**31) % 2**32 - 2**31

        sums = loop(
            (3, 4),
            (9,),
            lambda i, j, k: sum(map(operator.mul, lanes(a[i, k]), lanes(b[k, j]))),
            wrapped,
        )
        expected = (sums - 3 * c.astype(np.int64)).astype(np.int32)
        self.expect(
            expected,
            "ik,kj->ij",
            a,
            b,
            c,
            alpha=70_001,
            beta=-3,
            packed_int8=packed,
            numerics=Numerics(accumulate=accumulate),
        )

    @parameterized.parameters(
        ("float32", "float16", "float32", {}),
        ("float16", "bfloat16", "float32", {}),
        ("float8_e4m3fn", "float8_e5m2fnuz", "float32", {}),
        ("uint8", "int32", "int32", {}),
        ("int8", "int8", "float32", {}),
        ("float32", "float32", "float32", {"out_dtype": "bfloat16"}),
        ("float8_e5m2", "float8_e5m2", "float32", {"out_dtype": "bfloat16"}),
        ("float16", "float16", "float16", {"accumulate": "sequential", "accumulator": "bfloat16"}),
    )
    def test_any_other_combination_lists_the_valid_ones(self, a, b, c, numerics):
        arrays = np.ones((2, 2), a), np.ones((2, 2), b), np.ones((2, 2), c)
        with self.assertRaisesRegex(
            ValueError, f"(?s)not take a: {a}, b: {b}.*complex128.*bfloat16 or float32.*int8.*fnuz"
        ):
            jaxconv.contract("ik,kj->ij", *arrays, beta=1, numerics=Numerics(**numerics))


@harness.sampled(2)
class TransformationTest(ContractTestCase):
    @parameterized.parameters(
        ("fast", {"dtype": "bfloat16", "every": 4}),
        ("fast", {"dtype": "complex64", "conjugate_a": True, "alpha": [0.3, 1]}),
        ("sequential", {"dtype": "complex64", "conjugate_b": True}),
        ("exact", {"patterns": list(data.PATTERNS), "workspace_limit": 22_000}),
    )
    @harness.sampled(4)
    def test_gradients_against_the_oracle(self, accumulate, fields):
        options = {
            "stride": 2,
            "dilation": 2,
            "padding": [3, 1],
            "mirror_b": "r",
            "alpha": 0.3,
            "beta": -2,
        }
        options |= {"numerics": {"accumulate": accumulate}, "checks": ["forward", "gradients"]}
        self.check(
            harness.contraction("n(h+r)c,nrco->noh", [2, 9, 3], [2, 3, 3, 4], **options | fields)
        )

    @parameterized.parameters(("float32", "fast"), ("complex64", "fast"), ("float32", "sequential"))
    def test_derivatives_are_those_of_the_formula(self, dtype, accumulate):
        arguments = [dyadic(*shape, dtype=dtype) for shape in ((2, 3), (3, 4), (2, 4))]
        arguments += [np.array(each, dtype) for each in (1.5, -0.5)]

        def ours(a, b, c, alpha, beta):
            numerics = Numerics(accumulate=accumulate)
            return jaxconv.contract(
                "ik,kj->ij", a, b, c, alpha=alpha, beta=beta, conjugate_b=True, numerics=numerics
            )

        def formula(a, b, c, alpha, beta):
            return alpha * jnp.matmul(a, b.conj(), precision="highest") + beta * c

        def derivatives(function):
            y, tangent = jax.jvp(function, arguments, arguments)
            return tangent, jax.vjp(function, *arguments)[1](y)

        jax.tree.map(
            np.testing.assert_array_equal,
            *(jax.jit(functools.partial(derivatives, f))() for f in (ours, formula)),
        )

    def test_second_order(self):
        a, b = dyadic(2, 3), dyadic(3, 2)
        ours, theirs = (
            jax.jit(jax.hessian(lambda a, b, op=op: (op("ik,kj->ij", a, b) ** 2).sum(), (0, 1)))(
                a, b
            )
            for op in (jaxconv.contract, jnp.einsum)
        )
        jax.tree.map(self.assert_values, ours, theirs)

    @parameterized.parameters(
        ((0, None, None, None), None, "fast"),
        ((None, 2, 1, None), None, "exact"),
        ((1, 0, None, None), None, "fast"),
        ((None, None, 0, None), None, "fast"),
        ((0, None, None, 0), None, "fast"),
        ((0, 0, 0, None), 3, "fast"),
    )
    def test_vmap(self, axes, every, accumulate):
        items = [dyadic(2, *shape) for shape in ((5,), (3, 4), (3, 4))] + [np.array([0, 2], "f")]
        options = {"beta": 2, "every": every, "numerics": Numerics(accumulate=accumulate)}

        def call(op, a, b, c, alpha):
            return op("(i+k),kj->ij", a, b, c, alpha=alpha, **options)

        mapped = [
            each[1] if axis is None else np.moveaxis(each, 0, axis)
            for each, axis in zip(items, axes, strict=True)
        ]
        expected = [
            call(
                oracle.contract,
                *(each[1 if axis is None else i] for each, axis in zip(items, axes, strict=True)),
            )
            for i in range(2)
        ]
        self.assert_values(
            jax.vmap(functools.partial(call, jaxconv.contract), axes)(*mapped), expected
        )

    @parameterized.parameters(
        ("fast", {"dtype": "float8_e5m2"}),
        ("fast", {"dtype": "complex64", "conjugate_a": True}),
        ("exact", {"every": 499, "dtype": "bfloat16"}),
    )
    def test_within_the_workspace_limit(self, accumulate, fields):
        options = {"beta": 2, "numerics": {"accumulate": accumulate}, "workspace_limit": 2**20}
        case = harness.contraction("ik,jk->ji", [1500, 1500], [1501, 1500], **options | fields)
        self.assertLessEqual(harness.temporary_bytes(case, "xla"), 2**20)

    def test_float32_is_not_tf32(self):
        a = np.full((256, 256), 1 + 2**-12, np.float32)
        with jax.default_matmul_precision("bfloat16"):
            self.assertEqual(jaxconv.contract("ik,kj", a, np.ones_like(a))[0, 0], 256 + 2**-4)


@harness.sampled(2)
class BadInputTest(harness.TestCase):
    @parameterized.parameters(
        ({"subscripts": "ik,kj,jl->il"}, ValueError, "cannot be read"),
        ({"subscripts": 3}, TypeError, "subscripts=3"),
        ({"subscripts": "ii,kj->ij"}, ValueError, "'i' twice in a.*jnp.diagonal"),
        ({"subscripts": "ik,kj->iz"}, ValueError, "'z' in the output only"),
        ({"subscripts": "ikm,kj->ij"}, ValueError, r"a has shape \(2, 3\).*names 3"),
        ({"subscripts": "ik,jk->ij"}, ValueError, "index 'k' has size 3 in a.* 4 in b"),
        ({"subscripts": "i(h+k),kj"}, ValueError, "has a window; add '->'"),
        ({"subscripts": "i(h+k),kj->ij"}, ValueError, r"window \(h\+k\); make one"),
        ({"subscripts": "i(h+k),j(w+k)->ijhw"}, ValueError, "size of index 'k'"),
        (
            {"subscripts": "i(h+k),jk->ijh"},
            ValueError,
            "larger than the padded input on axis 1.* a has size 3",
        ),
        ({"stride": 2}, ValueError, "stride=2 is for windows"),
        ({"stride": np.array([1, 2])}, ValueError, r"stride=\[1, 2\] is for windows"),
        ({"subscripts": "(i+k)r,k(j+r)->ij", "stride": [1] * 3}, ValueError, "are 2 windows"),
        ({"mirror_a": "i"}, ValueError, "mirror_a='i'.*It has 'k'"),
        ({"mirror_b": ["k"]}, ValueError, r"mirror_b=\['k'\]"),
        ({"conjugate_a": "yes"}, TypeError, "conjugate_a='yes'"),
        (
            {"c": np.ones((4, 2), "f"), "beta": 1},
            ValueError,
            r"c has shape \(4, 2\); pass shape \(2, 4\)",
        ),
        ({"alpha": np.ones(2)}, TypeError, r"alpha has shape \(2,\)"),
        ({"alpha": "2"}, TypeError, "alpha='2'"),
        ({"alpha": 1j}, TypeError, "alpha=1j, but the sum is float32"),
        ({"every": 0}, ValueError, "every=0"),
        ({"packed_int8": True}, TypeError, "packed_int8=True.*a has dtype float32"),
        ({"a": None, "b": None, "alpha": 0}, ValueError, "size of index 'i'; pass c"),
        ({"workspace_limit": 10}, ValueError, "workspace_limit=10 cannot be met"),
        ({"numerics": Numerics(rounding="stochastic")}, ValueError, "key=None"),
        ({"dtype": "int8", "alpha": 0.5}, TypeError, "alpha=0.5, but the sum is int32"),
        ({"dtype": "int8", "alpha": 2**31}, ValueError, "does not fit in int32"),
        ({"dtype": "complex64", "numerics": EXACT}, NotImplementedError, "no complex64 operands"),
        (
            {"dtype": "complex64", "numerics": Numerics("tf32")},
            ValueError,
            "operands=.* does not apply",
        ),
    )
    def test_errors(self, changes, error, message):
        changes = dict(changes)
        dtype = changes.pop("dtype", "float32")
        good = {"subscripts": "ik,kj->ij", "a": np.ones((2, 3), dtype), "b": np.ones((3, 4), dtype)}
        with self.assertRaisesRegex(error, message):
            jaxconv.contract(**good | changes)


if __name__ == "__main__":
    absltest.main()
