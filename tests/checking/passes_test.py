"""Backward, transposed, streaming, norm and im2col kernels, in `verify`, `generate` and sweeps."""

import json
import pathlib
import sys
import types
from unittest import mock

import commands
import harness
import numpy as np
from absl.testing import absltest, parameterized

from jaxconv.check import user_function
from jaxconv.check.judge import Judge
from jaxconv.check.problems import CausalProblem, GradientProblem, RmsNormProblem, TransposedProblem
from jaxconv.testing import oracle, verify

LAYER = {"size": [5, 6], "batch": 2, "in_channels": 4, "out_channels": 6, "kernel": [2, 3]}
FIRST = {"layout": "channels_first"}


def with_data(problem):
    return problem.with_arrays(problem.make_arrays("normal"))


class GradientTest(parameterized.TestCase):
    @parameterized.parameters(
        (harness.case(**LAYER, stride=2, padding=1, groups=2, bias=True, residual=True),),
        (harness.case(**LAYER, **FIRST, dilation=2, padding=2, padding_mode="reflect"),),
        (harness.case(**LAYER, padding=[[3, -1], 2], padding_mode="replicate", dtype="bfloat16"),),
        (harness.case(**LAYER, bias=True, norm=True, activation="silu"),),
        (harness.case(**LAYER, dtype="complex64"),),
        (harness.case(**LAYER, bias=True, numerics={"accumulate": "sequential"}),),
        (harness.case(**LAYER | {"kernel": 3}, numerics={"accumulate": "winograd"}),),
        (harness.case(TransposedProblem, **LAYER, **FIRST, stride=2, groups=2, bias=True),),
        (harness.case(CausalProblem, **LAYER, padding_mode="replicate"),),
        (RmsNormProblem(name="norm", size=[5], channels=6, **FIRST, activation="gelu"),),
        (harness.contraction("bik,kj->bij", [2, 3, 4], [4, 5], alpha=0.3, bias=True),),
        (harness.contraction("...ikl,...kj->...ji", [2, 3, 4, 2], [1, 4, 5], dtype="float16"),),
    )
    @harness.sampled(2)
    def test_each_gradient_agrees_with_the_adjoint_and_can_fail(self, case):
        forward = with_data(case)
        dy = forward.make_cotangent("normal", every := np.arange(case.rows.count))
        expected, _ = Judge(forward, every).expected_gradients(dy)
        for name in case.gradient_names():
            problem = GradientProblem.build(case, name).with_arrays(forward.arrays | {"dy": dy})
            for judge in (Judge(problem), Judge(problem, problem.rows.sample(2))):
                self.assertTrue(judge.verdict(expected[name]).ok, name)
            wrong = expected[name].copy()
            wrong.flat[abs(wrong).argmax()] *= 1.03
            verdict = Judge(problem).verdict(wrong)
            self.assertEqual((verdict.wrong.sum(), verdict.cause), (1, None), name)

    def test_faults_of_backward_kernels_are_named(self):
        x, w = harness.normal((4, 50, 8), "bfloat16"), harness.normal((3, 8, 16), "bfloat16", 1)
        dy = harness.normal((4, 50, 16), "bfloat16", 2)
        windows = np.lib.stride_tricks.sliding_window_view

        def taps_of(array):
            return windows(np.pad(array.astype("f"), [(0, 0), (1, 1), (0, 0)]), 3, 1)

        def dx(w):
            return np.einsum("nlot,tco->nlc", taps_of(dy), w.astype("f")).astype("bfloat16")

        def dw(items):
            return np.einsum("nlct,nlo->tco", taps_of(x)[items], dy[items].astype("f"))

        for gradient, operands, right, wrong, cause in (
            ("x", (None, w), dx(w[::-1]), dx(w), "flipped kernel"),
            ("w", (x, None), dw(np.s_[:]), dw(np.s_[:3]), "dropped tail"),
            ("w", (x, None), dw(np.s_[:]), dw(np.s_[:])[::-1], "flipped kernel"),
            ("bias", (None, None), *(d.sum((0, 1), "f") for d in (dy, dy[1:])), "dropped block"),
        ):
            options = {"dy": dy, "gradient": gradient, "padding": 1}
            self.assertTrue(verify(*operands, right, **options).ok)
            self.assertEqual(verify(*operands, wrong, **options).cause, cause)


class CommandsTest(commands.InFolder):
    def test_every_gradient_in_an_archive_is_checked(self):
        x, w, bias, dy = (harness.normal(s) for s in ((2, 9, 4), (3, 4, 5), (5,), (2, 7, 5)))
        found = oracle.conv_gradients(dy, x, w, bias)
        gradients = {"grad_input": found["x"], "dw": found["w"], "dbias": found["bias"]}
        np.savez("all", x=x, w=w, bias=bias, y=oracle.conv(x, w, bias), dy=dy, **gradients)
        self.expect(0, r"^(.*\nPASS.*\n){4}$", "verify --dumps all.npz")
        np.save("dw", 2 * found["w"])
        self.expect(1, r"^.*dw float32\[3, 4, 5\] wio\nFAIL", "verify --dumps all.npz --dw dw.npy")
        self.expect(2, "the problem needs dy", "verify --x all.npz --dw dw.npy")

    @parameterized.parameters(
        ("'MIOpenDriver convfp16 -n 2 -c 3 -H 5 -W 5 -k 4 -F 2 -I NHWC'", "dy w", "--dx", True),
        ("mb2ic4oc6iw9kw3 --gradient w --w_order wio", "x dy", "--dw", True),
        ("mb2ic4oc6iw9kw3 --gradient bias", "dy", "--y", True),
        ("--subscripts ik,kj --a_shape 3,4 --b_shape 4,5 --gradient b", "a dy", "--db", True),
        ("--op rms_norm --size 9 --channels 4 --gradient gamma", "x gamma dy", "--dgamma", False),
        ("--op im2col --size 5,4 --in_channels 3 --kernel 2 --out_dtype float16", "x", "--y", True),
        (
            "--size 8 --in_channels 2 --out_channels 3 --kernel 3 --history true",
            "x w history",
            "--y",
            True,
        ),
        (
            "--op conv_transpose --size 8 --in_channels 2 --out_channels 3 --kernel 4",
            "x w",
            "--y",
            True,
        ),
    )
    def test_a_generated_pass_is_verified(self, problem, inputs, flag, is_exact):
        self.expect(0, "made: ", f"generate {problem} --out made --format npy --pattern exact_sums")
        manifest = json.loads(pathlib.Path("made/manifest.json").read_text())
        self.assertEqual([*manifest["arrays"]], [*inputs.split(), "expected", "bound"])
        self.assertEqual(np.load("made/bound.npy").any(), not is_exact)
        self.expect(0, "PASS", f"verify made {flag} made/expected.npy")
        np.save("wrong", np.roll(np.load("made/expected.npy"), 1))
        self.expect(1, "FAIL", f"verify made {flag} wrong.npy")

    @parameterized.parameters((1024, "normal"), (1025, "exact_sums"))
    def test_long_sums_get_exact_data_by_default(self, terms, pattern):
        shapes = f"--a_shape 2,{terms} --b_shape {terms},2"
        self.expect(0, "", f"generate --subscripts ik,kj {shapes} --out made --format npy")
        self.assertIn(f'patterns = ["{pattern}"]', pathlib.Path("made/problem.toml").read_text())
        self.assertEqual(np.load("made/bound.npy").any(), pattern == "normal")

    def test_each_gradient_of_a_problem_gets_a_folder(self):
        line = "'MIOpenDriver conv -n 1 -c 2 -H 4 -W 4 -k 2 -F 6'"
        self.expect(
            0, "made/1: .*gradient of x\nmade/2: .*gradient of w", f"generate {line} --out made"
        )
        self.expect(2, "pass one, as in --gradient=x", f"verify {line} --y made/1/expected.bin")

    def test_an_inconclusive_check_exits_2(self):
        np.savez(
            "zeros",
            x=np.zeros((1, 4, 2), "f"),
            w=np.ones((1, 2, 2), "f"),
            y=np.zeros((1, 4, 2), "f"),
        )
        self.expect(2, "INCONCLUSIVE", "verify --dumps zeros.npz")


class OtherOpsTest(parameterized.TestCase):
    def test_sizes_come_from_the_arrays(self):
        x, w = harness.normal((2, 4, 7)), harness.normal((4, 3, 5), seed=1)
        options = {"op": "conv_transpose", "stride": 2, "groups": 2, **FIRST}
        self.assertTrue(verify(x, w, oracle.conv(x, w, **options), **options).ok)
        gamma = harness.normal((7,), "bfloat16")
        self.assertTrue(verify(x[0], gamma, oracle.rms_norm(x[0], gamma), op="rms_norm").ok)
        self.assertFalse(verify(x, gamma, oracle.rms_norm(x, gamma, eps=1e-3), op="rms_norm").ok)

    def test_a_chunk_that_ignores_its_history(self):
        x, w, history = (harness.normal(s) for s in ((2, 6, 4), (3, 4, 5), (2, 2, 4)))
        y = oracle.conv(np.concatenate([history, x], 1), w)
        self.assertTrue(verify(x, w, y, history=history).ok)
        y = oracle.conv(x, w, padding="causal")
        self.assertEqual(verify(x, w, y, history=history).cause, "history ignored")

    def test_im2col(self):
        x = harness.normal((2, 9, 3))

        def patches(mode):
            padded = np.pad(x, [(0, 0), (1, 1), (0, 0)], mode)
            return np.concatenate([padded[:, tap : tap + 9] for tap in range(3)], -1)

        options = {"op": "im2col", "kernel": 3, "padding": 1}
        self.assertTrue(verify(x, None, patches("constant").astype("float16"), **options).ok)
        self.assertEqual(verify(x, None, patches("edge"), **options).cause, "wrong padding mode")


KERNELS = """
import numpy as np

def taps(x, count):
    return np.lib.stride_tricks.sliding_window_view(x, count, 1)

def dgrad(dy, w):
    padded = np.pad(dy, [(0, 0), (len(w) - 1,) * 2, (0, 0)])
    return np.einsum("nlot,tco->nlc", taps(padded, len(w)), w[::-1])

def wgrad(x, dy, w_shape):
    return np.einsum("nlct,nlo->tco", taps(x, w_shape[0]), dy)

def backward(x, w, dy):
    return {"dx": dgrad(dy, w), "dw": wgrad(x, dy, w.shape), "dbias": dy.sum((0, 1))}

def unflipped(dy, w):
    return dgrad(dy, w[::-1])

def unclear(x, w, dy):
    return dgrad(dy, w)

def stream(x, w, padding, history):
    joined = np.pad(x, [(0, 0), *padding, (0, 0)]) if history is None else np.hstack([history, x])
    return np.einsum("nlct,tco->nlo", taps(joined, len(w)), w), joined[:, 1 - len(w) :]

def stale_history(x, w, padding, history):
    y, new = stream(x, w, padding, history)
    return y, new if history is None else history

def im2col(x, kernel_shape):
    return taps(x, kernel_shape[0]).swapaxes(2, 3).reshape(len(x), -1, kernel_shape[0] * x.shape[2])

def in_torch(x: "torch.Tensor", gamma):
    return x.normalised(gamma)
"""
SIZES = "size = [12]\nbatch = 2\nin_channels = 4\nkernel = 3\n"
CASE = f"{SIZES}out_channels = 5\npatterns = ['exact_sums', 'normal']\n"


class Tensor:
    """What jaxconv uses of a PyTorch tensor, with one operation."""

    device, requires_grad, grad_scale = "cpu", False, 1

    def __init__(self, array):
        self.array, self.dtype, self.shape = array, f"torch.{array.dtype}", array.shape

    def to(self, *_):
        return self

    detach = cpu = to

    def numpy(self):
        return self.array

    def requires_grad_(self):
        self.requires_grad = True
        return self

    def normalised(self, gamma):
        def backward(dy):
            found = oracle.rms_norm_gradients(dy.array * self.grad_scale, self.array, gamma.array)
            self.grad, gamma.grad = map(Tensor, found.values())

        y = Tensor(oracle.rms_norm(self.array, gamma.array))
        y.backward, y.requires_grad = backward, self.requires_grad or gamma.requires_grad
        return y


class SweepTest(commands.InFolder):
    def setUp(self):
        super().setUp()
        pathlib.Path("kernels.py").write_text(KERNELS)
        self.addCleanup(user_function.load.cache_clear)

    def outcomes(self, text, names):
        self.out.unlink(missing_ok=True)
        listed = ",".join(f"kernels.py:{name}" for name in names.split())
        _, self.printed = self.sweep(text, f"--implementations={listed}")
        return [(each["status"], each["checks_run"]) for each in self.records()]

    def test_backward_kernels(self):
        self.assertEqual(
            self.outcomes(f"[[case]]\n{CASE}bias = true", "dgrad wgrad backward unflipped unclear"),
            [("pass", 2), ("pass", 2), ("pass", 6), ("fail", 2), ("error", 0)],
        )
        self.assertRegex(self.printed, "(?s)Cause: flipped kernel.*return a dict")

    def test_a_case_may_ask_for_some_gradients(self):
        self.assertEqual(
            self.outcomes(f"[[case]]\n{CASE}gradients = ['x']", "wgrad backward unclear"),
            [("unsupported", 0), ("pass", 2), ("pass", 2)],
        )
        self.assertEqual(
            self.outcomes(f"[[case]]\n{CASE}stride = 2", "dgrad"), [("unsupported", 0)]
        )
        self.assertIn("it takes no stride", self.printed)

    @parameterized.parameters("", "history = true")
    def test_a_stream_is_fed_in_chunks(self, extra):
        text = f"[[causal_conv]]\n{CASE}chunks = [3, 4, 5]\n{extra}"
        self.assertEqual(self.outcomes(text, "stream stale_history"), [("pass", 2), ("fail", 2)])

    def test_im2col(self):
        self.assertEqual(self.outcomes(f"[[im2col]]\n{SIZES}", "im2col"), [("pass", 2)])

    def test_a_function_on_tensors_is_differentiated(self):
        torch = types.SimpleNamespace(from_numpy=Tensor, float32=None)
        self.enter_context(mock.patch.dict(sys.modules, torch=torch))
        text = "[[rms_norm]]\nsize = [9]\nchannels = 4\nchecks = ['forward', 'gradients']"
        self.assertEqual(self.outcomes(text, "in_torch"), [("pass", 6)])
        self.enter_context(mock.patch.object(Tensor, "grad_scale", 1.01))
        self.assertEqual(self.outcomes(text, "in_torch"), [("fail", 6)])

    @parameterized.parameters(
        f"[[im2col]]\n{SIZES}padding = 1\nnumerics.out_dtype = 'bfloat16'\npatterns = ['special']",
        f"[[causal_conv]]\n{CASE}history = true\nchunks = [5, 7]\nimplementations = ['xla']",
        "[[contraction]]\nsubscripts = 'ik,kj'\na_shape = [3, 9]\nb_shape = [9, 4]\nbias = true\n"
        "dtype = 'float8_e4m3fn'\nb_dtype = 'float16'\nnumerics.out_dtype = 'bfloat16'\n"
        "grid.activation = ['gelu_tanh']",
        "[[contraction]]\nsubscripts = 'ik,kj'\na_shape = [3, 9]\nb_shape = [9, 4]\nbias = true\n"
        "bias_index = 'i'\nbeta = 2\nchecks = ['forward', 'gradients']",
    )
    def test_jaxconv_passes_too(self, text):
        status, printed = self.sweep(text)
        self.assertEqual(status, 0, printed)


if __name__ == "__main__":
    absltest.main()
