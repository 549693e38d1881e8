"""MIOpenDriver commands, benchdnn descriptors, and a user's own function in a sweep."""

import contextlib
import pathlib
import sys

import commands
import numpy as np
from absl.testing import absltest, parameterized

from jaxconv.check import user_function
from jaxconv.check.errors import InputError
from jaxconv.sweep import config

SHORT = (
    "./bin/MIOpenDriver convfp16 -n 2 -c 4 -H 9 -W 8 -k 6 -y 3 -x 2 -p 1 -q 0 -u 2 -v 1 -l 1 -j 3"
)
LONG = (
    "MIOpenDriver convfp16 --batchsize 2 --spatial_dim 2 --pad_h 1 --pad_w 0 --pad_d 0 "
    "--conv_stride_h 2 --conv_stride_w 1 --conv_stride_d 0 --dilation_h 1 --dilation_w 3 "
    "--dilation_d 0 --group_count 1 --mode conv --pad_mode default --trans_output_pad_h 0 --in_d 1 "
    "--in_h 9 --in_w 8 --fil_d 1 --fil_h 3 --fil_w 2 --in_channels 4 --out_channels 6 --time 1"
)
SHAPE = "ic2oc3iw5kw3"


class GrammarTest(commands.TestCase):
    def file(self, text, name="shapes"):
        (self.folder / name).write_bytes(text.encode())
        return str(self.folder / name)

    @parameterized.parameters(
        (SHORT, {"kernel": [3, 2], "dilation": [1, 3], "out": (2, 6, 5, 5), "dtype": "float16"}),
        ("MIOpenDriver conv", {"out": (100, 32, 30, 30), "checks": ("forward", "gradients")}),
        (
            "conv -_ 3 -! 5 -@ 2 -# 3 -$ 1 -^ 2 -F 1",
            {"out": (100, 32, 2, 30, 30), "checks": ("forward",)},
        ),
        ("convint8 -g 3 -k 6 -b 1", {"groups": 3, "bias": True, "checks": ("forward",)}),
        ("conv -z same -u 2 -y 3 -x 4", {"padding": [0, 1]}),  # Not XLA's: the odd element is lost.
        ("conv -z valid -p 2 -l 2", {"padding": [2, 0]}),  # The driver drops the mode here.
        (
            "conv --in_layout nhwc -f NHWC",
            {"x_order": "nhwc", "w_order": "ohwi", "y_order": "nchw"},
        ),
        ("ic2oc3iw5kw3", {"out": (2, 3, 3), "bias": "float32", "layout": "channels_first"}),
        ("g2mb1_ic4oc6_ih9kh3dh1sh2ph2", {"dilation": [2, 2], "groups": 2, "out": (1, 6, 5, 5)}),
        ('ic1oc1id4od4kd2n"cubic"', {"padding": [[0, 1]] * 3, "name": "cubic"}),
        ("ic1oc1ih8oh4kh3sh2ph0_iw7ow2kw1sw2pw0", {"padding": [[0, 1], [0, -4]]}),
        ("ic1oc1iw9ow2kw2sw2", {"padding": [[-2, -2]]}),  # C rounds -5 / 2 toward zero.
        (
            f"benchdnn --conv --mode=P --mb=7 --dt=bf16:bf16:f32 --dir=FWD_I --stag=axb --wtag=xba "
            f"--attr-post-ops=sum+relu:0.25 {SHAPE}",
            {
                **{"batch": 7, "dtype": "bfloat16", "bias": False, "residual": "float32"},
                **{"x_order": "nwc", "w_order": "wio", "activation": ["leaky_relu", 0.25]},
            },
        ),
    )
    def test_one_problem(self, text, expected):
        (case,) = config.load(text)
        fields = case.definition() | {"out": case.spec().out_shape}
        self.assertEqual({key: fields[key] for key in expected}, expected)

    def test_long_flags_logs_and_scripts(self):
        log = f"#!/bin/sh\nexport A=1\r\nMIOpen(HIP): Command [LogCmdConvolution] {SHORT}\n\n"
        continued = LONG.replace("--mode", "\\\n  --mode")
        self.assertEqual(config.load(self.file(f"\ufeff{log}{continued}")), config.load(SHORT))

    def test_a_shape_file_with_lists_resets_and_batches(self):
        self.file(f"# A comment\n{SHAPE} ic2oc3iw6kw3 # and another\n", "inner")
        text = "--dt=f16, \\\n  bf16 --batch=inner\n--reset --dir=BWD_D ic2oc3iw7kw3\n"
        cases = config.load(self.file(text))
        self.assertEqual(
            [(case.size[0], case.dtype[:2], case.checks[0][0]) for case in cases],
            [(5, "fl", "f"), (5, "bf", "f"), (6, "fl", "f"), (6, "bf", "f"), (7, "fl", "g")],
        )

    def test_in_a_config(self):
        self.file(f"{SHAPE}\nic2oc3iw6kw3")
        text = "[defaults]\nseed = 4\n[[case]]\nproblem = 'shapes'\nbatch = 1\ngrid.stride = [1, 2]"
        cases = config.load(self.write(text))
        self.assertEqual([(case.seed, case.batch) for case in cases], [(4, 1)] * 4)
        self.assertEqual(cases[1].name, f"{SHAPE} stride=2")

    @parameterized.parameters(
        ("conv -Z 1 -L 4", "not support.*\n.*--tensor_vect 1"),
        ("conv -U fp8", "--in_cast_type fp8"),
        ("MIOpenDriver pool -n 1", "'pool' is not one of the drivers"),
        ("conv -n2 -c 3", "no flag '-n2'"),
        ("conv -n", "-n has no value"),
        ("conv -n 2.5", "--batchsize '2.5' is not an integer"),
        ("conv -_ 3 --conv_stride_d 0", "--conv_stride_d=0 is too small"),
        ("conv -n 1\nMIOpenDirver conv -n 2", "line 2.* is no MIOpenDriver command"),
        (f"--pool {SHAPE}", "the driver --pool"),
        (f"--dt=s32:s8:u8 {SHAPE}", "--dt=s32:s8:u8"),
        (f"--stag=aBx16b {SHAPE}", "--stag=aBx16b"),
        (f"--attr-post-ops=sum:0.5 {SHAPE}", "--attr-post-ops=sum:0.5"),
        (f"--attr-scales=src:common:2 {SHAPE}", "--attr-scales=src:common:2"),
        ("ic2oc3iw5kw3px1", "cannot be read from 'px1'"),
        ("ic2oc3id5kd3iw5kw3", "needs sizes for"),
        ("ic2oc3iw5", "kw is missing"),
        ("--batch=shapes", "includes itself"),
    )
    def test_what_is_refused_is_named(self, text, message):
        with self.assertRaisesRegex(InputError, message):
            config.load(self.file(text))

    def test_the_rest_can_run(self):
        problems = self.file(f"{SHAPE}\n--attr-fpmath=bf16 {SHAPE}")
        status, printed = self.run_cli("sweep", problems)
        self.assertEqual((status, "--skip_unsupported" in printed), (2, True))
        status, printed = self.run_cli(
            "sweep", problems, "--skip_unsupported", "--implementations=xla"
        )
        self.assertEqual(status, 0)
        self.assertRegex(printed, "(?s)not run: line 2: --attr-fpmath=bf16.*1 pass")

    @parameterized.parameters(
        SHORT, LONG, "--dt=f16 --mb=3 --wtag=axb g1mb2_ic4oc6_ih9oh5kh3sh2ph1dh0n1"
    )
    def test_mangled_problems_load_or_get_a_config_error(self, good):
        rng, outcomes = np.random.default_rng(0), set()
        pieces = [
            "",
            "0",
            "-",
            " ",
            "9" * 11,
            "9" * 5000,
            ",",
            "=",
            ":",
            "\\\n",
            "²",
            "\0",
            "x",
            "#",
        ]
        for _ in range(500):
            at = rng.integers(len(good))
            text = good[:at] + pieces[rng.integers(len(pieces))] + good[at + rng.integers(4) :]
            try:
                outcomes.add(bool(config.load(text)))
            except InputError as error:
                outcomes.add(False)
                self.assertRegex(str(error), "[;.] |does not support")
        self.assertEqual(outcomes, {True, False})


KERNELS = """
import jax
import numpy as np

def plain(x, w, bias, stride):
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[2], axis=2)[:, :, :: stride[0]]
    y = np.einsum("nclk,ock->nol", windows, w) + (0 if bias is None else bias[:, None])
    x[:] = 0  # The arrays are its own.
    return y

def flipped(x, w, bias, stride):
    return plain(x, w[..., ::-1], bias, stride)

def truncating(x, w, bias, stride):
    y = plain(x.astype("f"), w.astype("f"), None, stride)
    return (y.view("u4") >> 16).astype("u2").view(x.dtype)

def in_jax(x, w, bias, stride, padding, **rest):
    return jax.lax.conv(x, w, stride, padding, "highest") + bias[:, None]

def last(x, w, bias):
    return plain(x.swapaxes(1, 2), w.swapaxes(1, 2), bias, (1,)).swapaxes(1, 2)

def gemm(subscripts, a, b, alpha):
    return np.einsum(subscripts, a, b) * np.float32(alpha)

def refusing(x, w, bias):
    raise NotImplementedError("only even sizes")

def forgetful(x, w, bias):
    plain(x, w, bias, (1,))
"""
CASE = f"[[case]]\nproblem = '{SHAPE}'\nsize = [20]\n"


class UserFunctionTest(commands.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(contextlib.chdir(self.folder))
        pathlib.Path("kernels.py").write_text(KERNELS)
        self.addCleanup(sys.modules.pop, "kernels", None)
        self.addCleanup(user_function.load.cache_clear)

    def outcomes(self, text, names, *flags):
        listed = ",".join(f"kernels:{name}" for name in names.split())
        _, self.printed = self.sweep(text, f"--implementations={listed}", *flags)
        return [(each["status"], each["checks_run"]) for each in self.records()]

    def test_numpy_and_jax_functions(self):
        text = CASE + "stride = 2\nchecks = ['forward', 'gradients', 'repeat']"
        self.assertEqual(
            self.outcomes(text, "plain in_jax flipped"), [("pass", 6), ("pass", 12), ("fail", 6)]
        )
        self.assertIn(
            "kernels:plain had no gradients check: it is not a JAX function", self.printed
        )
        self.assertRegex(self.printed, "FAIL .*kernels:flipped.*\n  Cause: flipped kernel")

    def test_a_fault_within_the_bound_fails(self):
        text = CASE + "dtype = 'bfloat16'\nweight_dtype = 'bfloat16'\nnumerics = {}\nbias = false"
        self.assertEqual(self.outcomes(text, "truncating"), [("fail", 2)])
        self.assertStartsWith(self.records()[0]["diagnosis"], "Cause: truncation")

    def test_other_orders_and_contractions(self):
        orders = "x_order = 'nwc'\nw_order = 'owi'\ny_order = 'nwc'"
        self.assertEqual(self.outcomes(CASE + orders, "last"), [("pass", 2)])
        self.out.unlink()
        text = "[[contraction]]\nsubscripts = 'ik,k'\na_shape = [3, 4]\nb_shape = [4]\nalpha = 2\n"
        self.assertEqual(
            self.outcomes(text + "grid.beta = [0, 1]", "gemm"), [("pass", 2), ("unsupported", 0)]
        )

    def test_what_a_function_cannot_do_is_said(self):
        self.outcomes(CASE + "grid.dilation = [1, 2]", "refusing forgetful")
        self.assertEqual(
            [(each["status"], each["message"][:44]) for each in self.records()],
            [
                ("unsupported", "only even sizes"),
                ("error", "TypeError: kernels:forgetful returned None; "),
                *[("unsupported", "it takes no dilation")] * 2,
            ],
        )

    def test_it_is_timed_and_plotted_and_never_resumed(self):
        flags = "--benchmark", "--rounds=1", "--plot=ratios.svg", "--resume"
        self.outcomes(CASE, "plain", *flags)
        self.assertIn("against lax", pathlib.Path("ratios.svg").read_text())
        self.assertLen(self.outcomes(CASE, "plain", "--resume"), 2)

    @parameterized.parameters(
        ("kernels.py:plain", 0, "1 pass"),
        ("kernels:plane", 2, "has no function 'plane'"),
        ("kernals:plain", 2, "No module named 'kernals'"),
    )
    def test_names(self, name, status, message):
        result = self.run_cli("sweep", SHAPE, f"--implementations={name}")
        self.assertEqual(result[0], status)
        self.assertIn(message, result[1])


if __name__ == "__main__":
    absltest.main()
