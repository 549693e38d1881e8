"""Pasted MIOpen logs, benchdnn files and ONEDNN_VERBOSE logs give the problems that they state."""

from unittest import mock

import commands
from absl.testing import absltest, parameterized

from jaxconv.check.errors import InputError
from jaxconv.check.problems import KINDS
from jaxconv.sweep import config

CONV = "MIOpenDriver conv -n 2 -c 4 -H 9 -W 8 -k 6"
LOGGED = "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver"
SHAPE = "ic2oc3iw5kw3"
# oneDNN 3.12 printed these for the PyTorch calls in the comments.
# conv2d(x, w, b, (2, 1), (1, 0), (1, 2)), with x of (2, 16, 14, 13) and w of (32, 16, 3, 2).
SIZES = "mb2_ic16oc32_ih14oh7kh3sh2dh0ph1_iw13ow11kw2sw1dw1pw0"
FORWARD = (
    "onednn_verbose,v1,primitive,exec,cpu,convolution,jit:avx2,forward_training,"
    "src:f32:a:blocked:aBcd8b::f0 wei:f32:a:blocked:ABcd8b8a::f0 bia:f32:a:blocked:a::f0 "
    f"dst:f32:a:blocked:aBcd8b::f0,attr-scratchpad:user,alg:convolution_direct,{SIZES},0.0251465"
)
BACKWARD_DATA = (
    "onednn_verbose,v1,primitive,exec,cpu,convolution,x64:gemm:jit,backward_data,"
    "src:f32:a:blocked:abcd::f0 wei:f32:a:blocked:abcd::f0 bia:undef::undef::: "
    f"dst:f32:a:blocked:abcd::f0,attr-scratchpad:user,alg:convolution_direct,{SIZES},23.8179"
)
BACKWARD_WEIGHTS = FORWARD.replace("forward_training", "backward_weights")
# conv_transpose2d(x, w, b, 2, 0, (1, 0)), channels-last, x of (2, 16, 7, 6) and w of (16, 4, 3, 3).
DECONV = (
    "onednn_verbose,v1,primitive,exec,cpu,deconvolution,conv:any+brgconv_strided:avx2,"
    "forward_training,src:f32::blocked:acdb::f0 wei:f32:ap:blocked:Acdb8a::f0 "
    "bia:f32:a:blocked:a::f0 dst:f32::blocked:acdb::f0,attr-scratchpad:user,"
    "alg:deconvolution_direct,mb2_ic16oc4_ih7oh16kh3sh2dh0ph0_iw6ow13kw3sw2dw0pw0,0.064209"
)
# A linear layer from 96 to 48 features with a leaky ReLU.
LINEAR = (
    "onednn_verbose,v1,primitive,exec,cpu,inner_product,brg_matmul:avx2,forward_inference,"
    "src:f32::blocked:ab::f0 wei:f32::blocked:ab::f0 bia:f32::blocked:a::f0 "
    "dst:f32::blocked:ab::f0,attr-scratchpad:user attr-post-ops:eltwise_relu:0.1,,mb64ic96oc48,0.01"
)
# From oneDNN 3.13's C++ interface.
MATMUL = (
    "onednn_verbose,v1,primitive,exec,cpu,matmul,brg_matmul:avx2,undef,src:f32::blocked:ab::f0 "
    "wei:f32::blocked:ba::f0 bia:f32::blocked:ab::f0_mask2 dst:f32::blocked:ab::f0,"
    "attr-post-ops:sum:0.5+eltwise_gelu_tanh,,5x7:7x3,0.996826"
)
OTHER_LINES = """\
onednn_verbose,v1,info,oneDNN v3.12.0 (commit 80afa71049cd69a3df32adcccb623b12cd7baa22)
onednn_verbose,v1,primitive,info,template:operation,engine,primitive,implementation,prop_kind
onednn_verbose,v1,primitive,create:dispatch,convolution,unsupported format tag,src/cpu/a.cpp:261
onednn_verbose,v1,primitive,exec,cpu,reorder,jit:blk,undef,src:f32::blocked:abcd::f0,,,2x16x14,0.25
onednn_verbose,v1,primitive,exec,cpu,pooling,jit:avx2,forward_training,,,,mb2ic3_iw8ow4kw2sw2pw0,0.1
MIOpen(HIP): Command [LogCmdBNorm] ./bin/MIOpenDriver bnormfp16 -n 2 -c 4 -H 9 -W 8 -m 1 --forw 1
MIOpen(HIP): MIOpenDriver [GPUMem] hipMalloc 512 at 0x7f00 Ok
- id: 85 algo: 1, time: 0.01 ms, ws: 0
--------
Epoch 1: it's 5% done
"""


class TestCase(commands.TestCase):
    def load(self, text, on_unsupported=None):
        path = self.folder / "pasted.log"
        path.write_bytes(text.encode())
        return config.load(str(path), on_unsupported)

    def assert_gives(self, text, expected):
        (case,) = self.load(text)
        shapes = {name: each.shape for name, each in case.shapes().items()}
        kind = next(heading for heading, kind in KINDS.items() if type(case) is kind)
        found = shapes | case.definition() | {"y": case.spec().out_shape, "kind": kind}
        self.assertEqual({key: found[key] for key in expected}, expected)


class MiopenTest(TestCase):
    @parameterized.parameters(
        (f"{LOGGED} conv -m conv -g 1 -F 1 -t 1 -M 0 -S 0", {"allow_tf32": True}),
        ("conv -M 1", {"allow_tf32": None}),
        ("convfp16 -M 0", {"allow_tf32": None}),
        (r"convfp32 --tuning_policy 3 --init_output_nan 1 -\& 2 -J 1 -~ 2", {"dtype": "float32"}),
        ("conv -F 2", {"checks": ("gradients",), "name": "conv x=100x3x32x32 w=32x3x3"}),
        (
            f"{CONV} -m trans -u 2 -p 1 -Y 1 -g 2 -z valid -f NHWC",
            {"kind": "conv_transpose", "w": (4, 3, 3, 3), "y": (2, 6, 18, 10), "w_order": "ihwo"},
        ),
        (f"{LOGGED} conv -c 4 -k 3 -m trans -g 2", {"w": (4, 3, 3, 3), "out_channels": 6}),
        (
            "CBAInferfp16 -J 4 -c 8",
            {"x": (32, 8, 32, 32), "dtype": "float16", "bias": True, "activation": "relu"},
        ),
        ("CBAInfer -F 5 -m 8 -A 0.25", {"bias": False, "activation": ["leaky_relu", 0.25]}),
        (f"{LOGGED} CAInferbfp16 -J 5 -n 1", {"dtype": "bfloat16", "checks": ("forward",)}),
        (f"{LOGGED} fp16 -J 6 -n 1", {"dtype": "float16", "bias": True, "activation": "none"}),
        (f"{LOGGED}  -J 6 -n 1", {"dtype": "float32", "bias": True}),
    )
    def test_one_command(self, text, expected):
        self.assert_gives(text, expected)

    def test_directions(self):
        lines = [f"{CONV} -b 1 -F {passes}" for passes in (1, 2, 4, 3, 5, 6)]
        cases = self.load("\n".join([*lines, *lines]))
        self.assertEqual(
            [(c.name.split()[3:], c.checks, list(c.gradients or ())) for c in cases],
            [
                ([], ("forward",), []),
                (["bwd"], ("gradients",), ["x", "bias"]),
                (["wrw"], ("gradients",), ["w", "bias"]),
                (["fwd+bwd"], ("forward", "gradients"), ["x", "bias"]),
                (["fwd+wrw"], ("forward", "gradients"), ["w", "bias"]),
                (["bwd+wrw"], ("gradients",), []),
            ],
        )

    def test_the_backward_passes_of_a_layer_share_one_number(self):
        cases = self.load("\n".join(f"{CONV} -u {u} -F {f}" for u in (1, 2) for f in (1, 2, 4)))
        self.assertEqual(
            [case.name.removeprefix("conv x=2x4x9x8 w=6x3x3") for case in cases],
            ["", " bwd", " wrw", " (3)", " (3) bwd", " (3) wrw"],
        )


class BenchdnnTest(TestCase):
    @parameterized.parameters(
        (
            "--repeats-per-prb=2 --mem-check=false --memory-kind=usm --ctx-init=4 --ctx-exe=4:1 "
            "--global-impl=jit --global-skip-impl=ref --summary=no-failures --num-streams=2 "
            f"--stream-kind=def --execution-mode=graph --attr-same-pd-check=true {SHAPE}",
            {"name": SHAPE},
        ),
        (
            f"--attr-post-ops=sum:1.0+swish:1.0 {SHAPE}",
            {"residual": "float32", "activation": "silu"},
        ),
        (f"--attr-post-ops=sum:1:0:f32+relu:0:0 {SHAPE}", {"activation": "relu"}),
        (f"--attr-post-ops=eltwise_relu:1e-05:0:1 {SHAPE}", {"activation": ["leaky_relu", 1e-5]}),
        (f"--attr-fpmath=tf32 {SHAPE}", {"allow_tf32": True}),
        (f"--attr-fpmath=tf32 --dt=bf16 {SHAPE}", {"allow_tf32": None}),
        ("--wtag=abdec g2ic4oc4ih5kh3", {"w_order": "ohwi"}),
        ("--wtag=hwigo g2ic4oc4ih5kh3", {"w_order": "hwio"}),
        (
            "--deconv ic2oc3iw5kw3sw2dw1pw1",
            {"kind": "conv_transpose", "w": (2, 3, 3), "y": (2, 3, 11), "w_order": "iow"},
        ),
        ("--deconv --wtag=abx ic2oc3iw5ow10kw3sw2", {"padding": [[0, 1]], "w_order": "oiw"}),
        ("--ip --stag=axb mb4ic2ih3oc5", {"w": (5, 2, 3, 3), "y": (4, 5, 1, 1), "x_order": "nhwc"}),
        ('5x7:7x3_n"fc"', {"name": "fc", "subscripts": "mk,kn->mn", "y": (5, 3), "bias": False}),
        (
            "--matmul --dt=bf16:f8_e4m3:f16 --bia_dt=f32 --stag=acb 2x5x7:1x7x3",
            {"subscripts": "akm,kn->amn", "a": (2, 7, 5), "b": (7, 3), "bias_index": "m"},
        ),
        ("--matmul --dt=s8:s8:s32 --attr-post-ops=sum 5x7:7x3", {"dtype": "int8", "beta": 1}),
    )
    def test_one_problem(self, text, expected):
        self.assert_gives(text, expected)

    def test_directions(self):
        cases = self.load(
            f"--dir=BWD_D,BWD_W,BWD_WB {SHAPE} --dir=BWD_W --bia-dt=f16 {SHAPE} --dir= {SHAPE}"
        )
        self.assertEqual(
            [list(case.gradients or ()) for case in cases],
            [["x"], ["w"], ["w", "bias"], ["w", "bias"], []],
        )

    @parameterized.parameters(
        (".*kh3[^0-9].*", ["a"]),
        ("^mb1ic2ih40oc3oh10kh31ph0n", ["b+"]),
        ("b+", ["b+"]),
        (r"kh3p\|kw3", ["a", "c"]),
    )
    def test_match_searches_the_descriptor_as_benchdnn_prints_it(self, pattern, names):
        shapes = "ic2oc3ih5kh3na mb1_ic2oc3_kh31ih40_nb+ ic2oc3iw5kw3nc"
        cases = self.load(f"--match={pattern} {shapes} --reset {SHAPE}")
        self.assertEqual([case.name for case in cases], [*names, SHAPE])

    def test_each_run_starts_from_the_defaults(self):
        cases = self.load(f"benchdnn --deconv --mb=3 {SHAPE}\n./benchdnn --conv {SHAPE}")
        self.assertEqual([case.name for case in cases], [f"deconv {SHAPE} mb=3", SHAPE])


class VerboseTest(TestCase):
    @parameterized.parameters(
        (
            FORWARD,
            {"x": (2, 16, 14, 13), "w": (32, 16, 3, 2), "stride": [2, 1], "dilation": [1, 2]}
            | {"padding": [[1, 1], [0, 0]], "bias": "float32", "x_order": "nchw"},
        ),
        (DECONV, {"w": (16, 4, 3, 3), "y": (2, 4, 16, 13), "x_order": "nhwc", "w_order": "iohw"}),
        (LINEAR, {"x": (64, 96, 1), "y": (64, 48, 1), "activation": ["leaky_relu", 0.1]}),
        (
            MATMUL,
            {"subscripts": "mk,nk->mn", "b": (3, 7), "beta": 0.5, "bias_index": "n"}
            | {"activation": "gelu_tanh"},
        ),
        (FORWARD.replace("user", "user attr-fpmath:tf32"), {"allow_tf32": True}),
        (
            "dnnl_verbose,exec,cpu,matmul,gemm:jit,undef,src_bf16::blocked:abc:f0 "
            "wei_bf16::blocked:acb:f0 dst_f32::blocked:abc:f0,"
            "scratchpad_mode:user;post_ops:'sum;eltwise_relu;';,,b2m5n3k7,0.1",
            {"subscripts": "amk,ank->amn", "b": (2, 3, 7), "beta": 1, "activation": "relu"},
        ),
    )
    def test_one_line(self, text, expected):
        self.assert_gives(text, expected)

    def test_a_log_gives_each_pass_once(self):
        created = FORWARD.replace("exec", "create:cache_miss")
        nested = BACKWARD_DATA.replace("exec", "create_nested:cache_miss").replace("mb2", "mb3")
        lines = [OTHER_LINES, created, nested, FORWARD + BACKWARD_DATA, BACKWARD_WEIGHTS]
        cases = self.load("\n".join(lines * 2))
        self.assertEqual(
            [(c.name.removeprefix(SIZES), c.checks, list(c.gradients or ())) for c in cases],
            [
                (" dir=FWD_D bia-dt=f32", ("forward",), []),
                (" dir=BWD_D", ("gradients",), ["x"]),
                (" dir=BWD_W bia-dt=f32", ("gradients",), ["w", "bias"]),
            ],
        )

    @parameterized.parameters(
        ("onednn_verbose,v1,1798540701790.334961,primitive,exec", ","),
        ("[0] onednn_verbose,primitive,exec", ","),
        ("dnnl_verbose,1607393146371.002930,create:cache_hit", ","),
        ("mkldnn_verbose,exec", ""),
    )
    def test_other_versions(self, start, attributes):
        line = (
            f"{start},cpu,convolution,jit:avx2,forward_inference,src_f32::blocked:aBcd8b:f0 "
            "wei_f32::blocked:ABcd8b8a:f0 bia_f32::blocked:a:f0 dst_f32::blocked:aBcd8b:f0,"
            f"{attributes}alg:convolution_direct,{SIZES},0.03"
        )
        self.assertEqual(self.load(line), self.load(FORWARD))


class PastedTest(TestCase):
    @parameterized.parameters(
        f'"{CONV}",',
        f"`{CONV}`",
        f"\u201c{CONV}\u201d",
        f"bash -c '{CONV}' # layer",
        f"{CONV} > x.log",
        f"{CONV} 2>&1 | tee y | head -n 5",
        f"{CONV} >>x.log 2>/dev/null &",
        f"{CONV} #layer",
        f"# It ends in \\\n{CONV}",
        f"echo # and so does this \\\n{CONV}",
        f"\x1b[1m[rank #0] srun -n 1 -c 8 {CONV}\x1b[0m",
        CONV.replace("-", "\u2013").replace("\u2013n", "\u2014batchsize"),
        CONV.replace(" ", "\xa0"),
        CONV.replace("MIOpenDriver", "$DRIVER"),
        CONV.replace("MIOpenDriver", '"${ROCM}/bin/MIOpenDriver"'),
        f"\ufeff{OTHER_LINES}\ufeff{CONV.removeprefix('MIOpenDriver ')}",
    )
    def test_a_command_as_it_is_pasted(self, text):
        self.assertEqual(self.load(text), config.load(CONV))

    @parameterized.parameters(
        f"./benchdnn --conv '{SHAPE}' 2>&1 | tee y",
        f"$BENCHDNN --mode=P --conv {SHAPE}",
        f"0:FAILED (errors:1 total:18) (3 ms) __REPRO: --conv --impl=jit {SHAPE}\ntests:1 passed:0",
        f"perf,cpu,jit:avx2,,--mode=P --conv {SHAPE},0.1,2,0.5",
        f"{SHAPE} # {CONV}",
        f"--dt=f32,\\\n# A comment\nf32 {SHAPE}",
    )
    def test_a_descriptor_as_it_is_pasted(self, text):
        self.assertEqual(self.load(text), config.load(SHAPE))

    def test_each_line_is_read_by_its_own_tool(self):
        text = f"{MATMUL}\n{CONV} && conv -n 3; benchdnn --ip ic2oc3\nbenchdnn --conv\n{SHAPE}"
        self.assertEqual(
            [case.name.split()[0] for case in self.load(text)],
            ["5x7:7x3", "conv", "conv", "ip", SHAPE],
        )

    def test_repeats_do_not_count_towards_the_limit(self):
        self.enter_context(mock.patch.object(config, "MOST_CASES", 3))
        self.assertLen(self.load(f"{CONV}\n{FORWARD}\n" * 5), 2)

    @parameterized.parameters(
        ("driver conv -c 8", "looks like a problem"),
        ("MIOpenDriver $OP -c 8", "looks like a problem"),
        ("$BENCHDNN --conv $SHAPE", "looks like a problem"),
        ("conv n 1 c 8", "looks like a problem"),
        ("  -k 8 -y 1", "looks like a problem"),
        (f"layer 1: {SHAPE}", "looks like a problem"),
        (FORWARD[40:], "looks like a problem"),
        (FORWARD[:-12], "does not end in sizes and a time"),
        (f"{CONV} -n '1", "open quote"),
        (f"{CONV} -M 2", "--math_type 2 is too large"),
        ("CBAInfer -n 1", "--fusion_mode 0 has a batch normalization"),
        ("CBAInfer -J 4 -m 2", "--activMode 2"),
        (f"{LOGGED} gemm -m 2", "'gemm' is not one of the drivers"),
        (MATMUL.replace("post-ops:sum:0.5+eltwise_gelu_tanh", "scales:wei:2"), "--attr-scales=wei"),
        (MATMUL.replace("gelu_tanh", "relu+binary_add:f32:2"), "--attr-post-ops=.*binary_add"),
        (MATMUL.replace("mask2", "mask3"), "a bias that is not a vector"),
        (MATMUL.replace("5x7:", "*x7:"), "sizes are left until it runs"),
        (f"--attr-post-ops=swish {SHAPE}", "--attr-post-ops=swish"),
        (f"--attr-post-ops=relu:0:0:2 {SHAPE}", "--attr-post-ops=relu:0:0:2"),
        (f"--attr-post-ops=relu+sum {SHAPE}", r"--attr-post-ops=relu\+sum"),
        ("--deconv --wtag=abx g2ic4oc4iw5kw3", "--wtag=abx"),
        ("5x7:6x3", "do not fit"),
        ("conv -H 2000000000", "32-bit indices"),
        ("conv -n 0", "--batchsize=0 is too small"),
        ("conv -c 3 -g 2", "groups=2 does not divide"),
        ("ic2oc3iw1kw5", "leaves no output"),
    )
    def test_a_line_that_gives_no_case_is_named(self, line, message):
        text, reports = f"{CONV}\n{line}\n{DECONV}", []
        with self.assertRaisesRegex(InputError, f"line 2: .*{message}") as caught:
            self.load(text)
        self.assertIn("--skip_unsupported", str(caught.exception))
        self.assertLen(self.load(text, reports.append), 2)
        self.assertRegex("\n".join(reports), f"^line 2: .*{message}.*$")

    def test_a_shape_too_large_for_memory_is_skipped(self):
        reports = []
        self.assertLen(self.load(f"{SHAPE} mb999999ic999999oc1iw999kw1", reports.append), 1)
        self.assertRegex(reports[0], "line 1: .* elements, too many for")

    def test_a_log_of_other_primitives_says_so(self):
        with self.assertRaisesRegex(InputError, "no convolution, deconvolution or matmul"):
            self.load(OTHER_LINES)

    def test_a_configs_keys_apply_to_the_kinds_that_have_them(self):
        self.load(f"{BACKWARD_DATA}\n{MATMUL}")
        table = "[[case]]\nproblem = 'pasted.log'\nchecks = ['forward']\n"
        conv, matmul = config.load(self.write(f"{table}batch = 5\nalpha = 2"))
        self.assertEqual((conv.batch, conv.gradients, matmul.alpha), (5, None, 2))
        with self.assertRaisesRegex(InputError, "unknown key 'bach'"):
            config.load(self.write(f"{table}bach = 5"))


if __name__ == "__main__":
    absltest.main()
