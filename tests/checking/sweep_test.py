"""The command line, its configs and its results."""

import dataclasses
import hashlib
import importlib.util
import json
import os
import pathlib
import subprocess
import sys
from unittest import mock

import commands
import harness
import numpy as np
from absl.testing import absltest, parameterized

import jaxconv
from jaxconv.check.errors import InputError
from jaxconv.check.problems import ContractionProblem, ConvProblem
from jaxconv.dispatch.implementations import IMPLEMENTATIONS
from jaxconv.sweep import benchmark, config, peers, runner, table
from jaxconv.sweep.worker import Worker, WorkerDied

CASE = """
[[case]]
name = "small"
size = [9]
in_channels = 2
out_channels = 3
kernel = 3
patterns = ["dyadic"]
"""
# Whether "cpu" can run depends on the machine.
WITHOUT_CPU = 'implementations = ["reference", "im2col", "xla", "pallas"]\n'
CONTRACTION = """
[[contraction]]
name = "product"
subscripts = "ik,kj->ij"
a_shape = [3, 4]
b_shape = [4, 5]
patterns = ["dyadic"]
"""
TRANSPOSED = CASE.replace("[[case]]", "[[conv_transpose]]") + "stride = 2\n"
CAUSAL = CASE.replace("[[case]]", "[[causal_conv]]")
NORM = """
[[rms_norm]]
name = "norm"
size = [9]
channels = 5
patterns = ["dyadic"]
"""
XLA = 'implementations = ["xla"]\n'
# What `--benchmark --out` wrote for CASE + XLA in version 1 of the format. Never regenerate it.
STORED = (pathlib.Path(__file__).parents[1] / "fixtures" / "results_v1.jsonl").read_text()


class ConfigTest(commands.TestCase):
    @parameterized.parameters(
        (
            CASE + "strides = 2",
            "case 'small': unknown key 'strides'; the nearest valid key is 'stride'",
        ),
        (CASE + "grid.dtypes = ['float16']", "case 'small'.* nearest valid key is 'dtype'"),
        (CASE + "numerics = {out_type = 'float16'}", "case 'small'.*'out_dtype'"),
        ("[defaults]\nbais = true" + CASE, r"\[defaults\].*'bias'"),
        (CASE.replace("[[case]]", "[[cases]]"), "nearest valid key is 'case'"),
        (CASE.replace("[[case]]", "[case]"), "double brackets"),
        (CASE.replace("kernel = 3", ""), "case 'small': kernel must be given"),
        (CASE + "grid.stride = [1, 0]", "case 'small stride=0': stride=0"),
        (CASE + "grid.stride = []", "grid.stride"),
        (CASE + "grid.kernel = [1]", "both on its own and in the grid"),
        (CASE + "dtype = 'fp16'", "dtype='fp16'"),
        (CASE + "bias = 'true'", "bias='true'"),
        (CASE + "packed = 'false'", "packed='false'"),
        (CASE + "implementations = ['cudnn']", "implementations='cudnn'"),
        (CASE + "checks = []", "checks="),
        (CASE + "groups = 3", "groups=3 does not divide in_channels=2"),
        (CASE + "stride = ", "not TOML.*end of document.*finish the last value"),
        (CASE + "stride =\u00a02\n", r"not TOML.*line 9.*correct the line 'stride =\\xa02'"),
        ("```toml" + CASE, "not TOML.*correct the line '```toml'"),
        (CASE.replace("dyadic", "subnormal"), "'subnormal'.*numerics.accumulate"),
        (CASE + "dtype = 'int8'\nchecks = ['gradients']", "'gradients', which is not for integers"),
        (CONTRACTION + "kernel = 3", "case 'product': unknown key 'kernel'"),
        (CONTRACTION + "checks = ['batch']", "checks='batch'"),
        (CONTRACTION + "b_dtype = 'int8'", "does not take a: float32, b: int8"),
        (CONTRACTION + "alpha = [1, 2]", "alpha=.*real number"),
        ("[defaults]\nbias = true" + CONTRACTION, r"\[defaults\].*'bias'"),
        (CASE + "norm = {epsilon = 1}", "unknown key 'epsilon'"),
        (CASE + "checks = ['prenorm']", "set norm = true"),
        (CASE + "output_padding = 1", "unknown key 'output_padding'"),
        (TRANSPOSED + "padding_mode = 'reflect'", "unknown key 'padding_mode'"),
        (CAUSAL + "chunks = [4, 4]", r"chunks=\[4, 4\] does not cut the stream"),
        (CAUSAL + "chunks = [9]\ndtype = 'float16'\nchecks = ['gradients']", "leave out chunks"),
        (NORM + "implementations = ['im2col']", "implementations='im2col'"),
        (CASE + CASE, "2 cases are named 'small'"),
        (
            CASE
            + "".join(f"grid.{key} = {[*range(1, 1001)]}\n" for key in ("seed", "batch", "stride")),
            "1,000,000,000 cases, over the limit of 10,000",
        ),
        ("version = 2" + CASE, "version=2"),
        ("", "no cases"),
        (CASE.encode("utf-16"), "not UTF-8"),
    )
    def test_a_bad_config_exits_2_before_anything_runs(self, text, message):
        status, printed = self.sweep(text)
        self.assertEqual(status, 2)
        self.assertRegex(printed, message)
        self.assertFalse(self.out.exists())

    @parameterized.parameters(
        (["sweep", "quikc"], "bundled ones are .*quick"),
        (["sweep", "elsewhere/quick.toml"], "not a file"),
        (["sweep"], "arguments are required: CONFIG"),
        (["sweep", "quick", "--bench"], "no flag --bench, and the nearest is --benchmark"),
        (["sweep", "quick", "--resume"], "--resume needs --out"),
        (["sweep", "quick", "--rounds=3"], "add --benchmark"),
        (["sweep", "quick", "--benchmark", "--torch_python=/no/such/python"], "cannot run PyTorch"),
    )
    def test_a_bad_command_line_exits_2(self, arguments, message):
        status, printed = self.run_cli(*arguments)
        self.assertEqual(status, 2)
        self.assertRegex(printed, message)

    def test_a_bom_and_crlf_make_no_difference(self):
        plain = config.load(self.write(CASE))
        self.assertEqual(config.load(self.write("\ufeff" + CASE.replace("\n", "\r\n"))), plain)

    @parameterized.parameters("shapes", "--batch=shapes")
    def test_a_file_of_problems_in_another_encoding_is_named(self, problem):
        (self.folder / "shapes").write_text("ic4oc5_iw17kw3", "utf-16")
        status, printed = self.sweep(f"[[case]]\nproblem = '{problem}'")
        self.assertEqual(status, 2)
        self.assertIn("shapes is not UTF-8 text; save it", printed)

    def test_grids_and_defaults(self):
        text = "[defaults]\ngrid.dtype = ['float16', 'float32']\ngrid.stride = [1, 2]"
        cases = config.load(self.write(text + CASE + "stride = 3\ngrid.bias = [false, true]"))
        self.assertEqual({case.stride for case in cases}, {3})
        self.assertEqual(cases[1].name, "small dtype=float16 bias=true")
        self.assertLen(cases, 4)

    def test_each_kind_of_case_takes_the_defaults_that_it_has(self):
        text = "[defaults]\nbias = true\nbeta = 2\nseed = 7"
        conv, contraction = config.load(self.write(text + CONTRACTION + CASE))
        self.assertEqual(
            (conv.bias, conv.seed, contraction.beta, contraction.seed), (True, 7, 2, 7)
        )

    def test_every_bundled_config_loads_and_is_listed(self):
        status, printed = self.run_cli("configs")
        self.assertEqual(status, 0)
        self.assertContainsSubset({"quick", "wan_cpu", "wan_full"}, config.bundled())
        for name in config.bundled():
            self.assertNotEmpty(config.load(name))
            self.assertIn(name, printed)

    def test_wan_shares_add_up_to_the_whole_decoder(self):
        self.assertAlmostEqual(
            sum(case.flop_share for case in config.load("wan_full")), 100, delta=0.01
        )

    @parameterized.parameters((CASE, ConvProblem), (CONTRACTION, ContractionProblem))
    def test_mangled_configs_load_or_get_a_config_error(self, good, kind):
        rng, outcomes = np.random.default_rng(0), set()
        values = [
            "0",
            "-1",
            "2.5",
            "nan",
            "true",
            "''",
            "[]",
            "[[]]",
            "{}",
            "[{}]",
            "2026-01-01",
            "[1, 'a']",
        ]
        for _ in range(400):
            key = rng.choice(kind.config_keys())
            kept = [line for line in good.splitlines() if not line.startswith(key + " ")]
            text = "\n".join([*kept, f"{rng.choice(['', 'grid.'])}{key} = {rng.choice(values)}"])
            try:
                outcomes.add(all(case.digest() for case in config.load(self.write(text))))
            except InputError as error:
                outcomes.add(False)
                self.assertRegex(str(error), f"{key}|padded input|^.*: [ab] has shape")
        self.assertEqual(outcomes, {True, False})


class RunTest(commands.TestCase):
    @harness.exhaustive
    def test_from_a_shell_with_a_case_too_large_for_memory(self):
        huge = CASE.replace("small", "huge").replace("[9]", "[100000, 100000, 100000]")
        command = ["-m", "jaxconv", "sweep", self.write(huge + XLA + CASE + XLA), "--out", self.out]
        done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
        self.assertEqual(done.returncode, 1, done.stderr)
        self.assertIn("[2/2] small: xla pass", done.stderr)
        self.assertIn("1 pass, 0 fail, 1 error", done.stdout)
        failed, passed = self.records()
        self.assertStartsWith(failed["message"], "out of memory")
        self.assertEqual(
            (passed["version"], passed["status"], passed["checks_run"]), (1, "pass", 1)
        )
        self.assertContainsSubset({"jax", "jaxlib", "jaxconv"}, passed["environment"]["versions"])
        self.assertNotEmpty(passed["environment"]["device"]["kind"])

    def test_the_worker_is_replaced_when_it_dies(self):
        worker = Worker()
        self.addCleanup(worker.stop)
        with self.assertRaises(WorkerDied):
            worker.call(os._exit, 9)
        self.assertEqual(worker.call(abs, -2), 2)

    def test_a_crash_is_blamed_on_the_implementation_that_caused_it(self):
        def call(function, *arguments):
            if arguments[1:] == ("im2col",):
                raise WorkerDied("killed")
            return function(*arguments)

        with mock.patch.object(self, "call", call):
            self.assertEqual(self.sweep(CASE + WITHOUT_CPU)[0], 1)
        self.assertEqual(
            [each["status"] for each in self.records()], ["pass", "error", "pass", "unsupported"]
        )

    def test_defaults_on_the_command_line(self):
        text = '[defaults]\ngrid.dtype = ["float16", "bfloat16"]\nimplementations = ["xla"]' + CASE
        self.assertEqual(
            self.sweep(text, "--defaults=dtype='float32'", "--defaults=kernel=5")[0], 0
        )
        (record,) = self.records()
        self.assertEqual((record["case"]["dtype"], record["case"]["kernel"]), ("float32", 3))
        for line, message in (("dtyp='float32'", "valid key is 'dtype'"), ("dtype", "TOML")):
            status, printed = self.run_cli("sweep", self.write(text), f"--defaults={line}")
            self.assertEqual(status, 2)
            self.assertRegex(printed, f"--defaults=.*{message}")

    def test_a_mismatch_exits_1_and_the_rest_go_on(self):
        honest = IMPLEMENTATIONS["im2col"]
        faulty = dataclasses.replace(
            honest, forward=lambda *a: [honest.forward(*a)[0].at[0, 2, 1].set(np.nan)]
        )
        with mock.patch.dict(IMPLEMENTATIONS, im2col=faulty):
            status, printed = self.sweep(CASE + WITHOUT_CPU)
        self.assertEqual(status, 1)
        self.assertRegex(printed, r"FAIL small, im2col: dyadic forward: 1 of 21 .* at \(0, 2, 1\)")
        self.assertIn("2 pass, 1 fail", printed)
        self.assertEqual(self.sweep(CASE + WITHOUT_CPU, "--resume")[0], 1)  # A failure stands.

    def test_wrong_patches_fail_every_implementation_from_one_comparison(self):
        honest = jaxconv.im2col
        with mock.patch("jaxconv.im2col", side_effect=lambda *a, **k: -honest(*a, **k)) as faulty:
            status, printed = self.sweep(CASE + WITHOUT_CPU + "checks = ['im2col']")
        self.assertEqual((status, faulty.call_count), (1, 2))  # To float32 and to float16.
        self.assertIn("FAIL small, xla: dyadic im2col to float32", printed)
        self.assertIn("0 pass, 3 fail", printed)

    def test_a_sweep_that_ran_nothing_is_no_pass(self):
        status, printed = self.sweep(CASE + "implementations = ['pallas']")
        self.assertEqual(status, 1)
        self.assertIn("nothing ran", printed)

    def test_resume_runs_only_what_is_missing_or_changed(self):
        self.assertEqual(self.sweep(CASE + XLA + "grid.stride = [1, 2]")[0], 0)
        first, second = self.out.read_bytes().splitlines(keepends=True)
        self.out.write_bytes(first + second[:100])
        status, printed = self.sweep(CASE + XLA + "grid.stride = [1, 2]", "--resume")
        self.assertEqual((status, printed.count("(resumed)"), len(self.records())), (0, 1, 2))
        self.assertStartsWith(self.out.read_bytes(), first)
        _, printed = self.sweep(CASE + XLA + "seed = 5\ngrid.stride = [1, 2]", "--resume")
        self.assertEqual((printed.count("(resumed)"), len(self.records())), (0, 4))

    def test_version_1_results_open(self):
        self.out.write_text(STORED)
        (stored,) = self.records()
        with mock.patch.object(runner, "environment", lambda _: stored["environment"]):
            status, printed = self.sweep(CASE + XLA, "--resume", "--benchmark")
        self.assertEqual((status, printed.count("(resumed)")), (0, 1))
        self.assertIn("vs torch_float32", printed)

    @parameterized.parameters(
        ("notes", [], "pass --resume"),
        ("notes", ["--resume"], "line 1 is not JSON"),
        ('{"format": "jaxconv-sweep", "version": 2}\n', ["--resume"], "version=2"),
        ('{"format": "jaxconv-sweep", "version": 1}\n', ["--resume"], "line 1 lacks the key"),
        (STORED.replace("temporary_bytes", "bytes"), ["--resume"], "line 1 has benchmark="),
        (STORED.replace('"seconds": ', '"seconds": -'), ["--resume"], "line 1 has benchmark="),
    )
    def test_an_existing_file_is_never_overwritten(self, content, flags, message):
        self.out.write_text(content)
        status, printed = self.sweep(CASE, *flags)
        self.assertEqual((status, self.out.read_text()), (2, content))
        self.assertIn(message, printed)


class DigestTest(commands.TestCase):
    TEXT = CONTRACTION + "numerics.accumulate = 'sequential'\n"

    def setUp(self):
        super().setUp()
        self.digests = self.folder / "digests.json"

    def from_the_oracle(self, text):
        return self.run_cli("digests", self.write(text), f"--out={self.digests}")

    def test_a_sweep_writes_what_the_oracle_does(self):
        text, written = self.TEXT + "checks = ['gradients']", self.folder / "written.json"
        self.assertEqual(self.from_the_oracle(text)[0], 0)
        status, _ = self.sweep(text, f"--digests={self.digests}", f"--write_digests={written}")
        self.assertEqual((status, written.read_text()), (0, self.digests.read_text()))
        arrays = config.load(self.write(text))[0].make_arrays("dyadic")
        digest = hashlib.sha256((arrays["a"] @ arrays["b"] + np.float32(0)).tobytes()).hexdigest()
        self.assertEqual(self.records()[0]["digests"]["dyadic"]["output"], digest[:16])

    @parameterized.parameters(
        ("alpha = 2", "dyadic output: the digest"), ("seed = 1", "inputs.*not the one")
    )
    def test_other_bits_fail_even_when_resumed(self, change, message):
        self.from_the_oracle(self.TEXT)
        self.assertEqual(self.sweep(self.TEXT + change)[0], 0)
        status, printed = self.sweep(self.TEXT + change, "--resume", f"--digests={self.digests}")
        self.assertEqual((status, self.records()[-1]["status"]), (1, "fail"))
        self.assertRegex(printed, message)

    @parameterized.parameters(
        ("", "not JSON"),
        ("[" * 100_000, "not JSON"),
        ("[]", "not a file of digests"),
        ('{"format": "jaxconv-digests", "version": 2}', "version=2"),
        ('{"format": "jaxconv-digests", "version": 1, "cases": {"product": 3}}', "damaged"),
        (
            '{"format": "jaxconv-digests", "version": 1, "cases": {}}',
            "no digests for case 'product'",
        ),
    )
    def test_a_bad_file_exits_2(self, content, message):
        self.digests.write_text(content)
        status, printed = self.sweep(self.TEXT, f"--digests={self.digests}")
        self.assertEqual(status, 2)
        self.assertIn(message, printed)

    def test_a_smooth_activation_in_float64_has_no_digests(self):
        keys = "numerics.accumulate = 'exact'\nactivation = 'silu'\nweight_dtype = 'float64'"
        self.assertIn("float64 activations", self.from_the_oracle(CASE + keys)[1])

    def test_what_cannot_be_shared_is_not_written(self):
        status, printed = self.from_the_oracle(CONTRACTION)
        self.assertEqual((status, self.digests.exists()), (2, False))
        self.assertIn("no bits that every backend shares", printed)
        honest = IMPLEMENTATIONS["im2col"]
        nudged = dataclasses.replace(
            honest, forward=lambda *a: [np.float32(1 + 2**-23) * honest.forward(*a)[0]]
        )
        with mock.patch.dict(IMPLEMENTATIONS, im2col=nudged):
            status, printed = self.sweep(
                CASE.replace("dyadic", "normal"), f"--write_digests={self.digests}"
            )
        self.assertEqual((status, self.digests.exists()), (1, False))
        self.assertIn("give other bits", printed)

    def test_an_existing_file_is_never_overwritten(self):
        self.digests.write_text("notes")
        self.assertEqual(
            (self.from_the_oracle(self.TEXT)[0], self.digests.read_text()), (2, "notes")
        )

    @harness.exhaustive
    def test_the_oracle_still_makes_the_bundled_digests(self):
        self.assertEqual(self.run_cli("digests", "portable", f"--out={self.digests}")[0], 0)
        self.assertEqual(
            self.digests.read_text(), config.find("portable", ".digests.json").read_text()
        )

    def test_a_gpu_reproduces_the_bundled_digests(self):
        """CI runs the same command on a CPU, with two versions of JAX."""
        if len(harness.devices()) == 1:
            self.skipTest("needs a GPU")
        status, printed = self.run_cli("sweep", "portable", "--digests=portable")
        self.assertEqual(status, 0, printed)


class BenchmarkTest(commands.TestCase):
    @parameterized.parameters(
        TRANSPOSED + "bias = true\noutput_padding = 1\npadding = [[2, 0]]\n",
        TRANSPOSED.replace("= 3", "= 4") + "groups = 2\nlayout = 'channels_first'\n",
        CAUSAL + "chunks = [1, 8]\nnorm = {clamp = true, eps = 2}\npadding_mode = 'replicate'\n",
        NORM + "activation = 'silu'\n",
    )
    @harness.sampled(2)
    def test_each_kind_of_layer_is_timed_beside_the_same_one_in_lax(self, text):
        with mock.patch.object(importlib.util, "find_spec", lambda _: None):
            status, printed = self.sweep(text + XLA, "--benchmark", "--rounds=1")
        self.assertEqual(status, 0, printed)
        self.assertIn("lax", self.records()[0]["benchmark"]["forward"]["speedup"])
        (case,) = config.load(self.write(text))
        arrays = case.make_arrays("dyadic")
        plain = peers.plain_lax(case.spec())(arrays)
        np.testing.assert_allclose(plain, case.function("xla")(arrays), atol=1e-6)

    @parameterized.parameters(
        ("", "einsum"), ("every = 2", "whole"), ("numerics.accumulate = 'sequential'", "fast")
    )
    def test_the_peer_of_a_contraction(self, extra, peer):
        with mock.patch.object(importlib.util, "find_spec", lambda _: None):
            status, printed = self.sweep(CONTRACTION + extra, "--benchmark", "--rounds=1")
        self.assertEqual(status, 0)
        self.assertIn(f"vs {peer}", printed)

    def test_the_einsum_peer_computes_the_same_contraction(self):
        case = harness.contraction(
            "ik,jk->ij", [3, 4], [5, 4], dtype="complex64", conjugate_b=True, alpha=2, beta=[0, 1]
        )
        arrays = case.make_arrays("dyadic")
        np.testing.assert_array_equal(
            peers.plain_einsum(case)(arrays), case.function("xla")(arrays)
        )

    def test_figures_are_recorded_and_printed(self):
        text = CASE + XLA + "checks = ['forward', 'gradients']\nflop_share = 1"
        with mock.patch.object(importlib.util, "find_spec", lambda _: None):
            status, printed = self.sweep(text, "--benchmark", "--rounds=1")
        self.assertEqual(status, 0)
        self.assertRegex(printed, "GFLOP/s +temp MiB +vs lax(.|\n)*weighted")
        figures = self.records()[0]["benchmark"]
        for name, flops in (("forward", 252), ("forward_backward", 756)):
            each = figures[name]
            self.assertAlmostEqual(each["flops_per_second"] * each["seconds"], flops)
            self.assertAlmostEqual(
                each["speedup"]["lax"] * each["seconds"], each["peer_seconds"]["lax"]
            )

    def test_contenders_take_turns(self):
        order = []
        timers = {name: lambda name=name: order.append(name) or len(order) for name in "ab"}
        self.assertEqual(benchmark.interleaved_medians(timers, 3), {"a": 4, "b": 3})
        self.assertEqual("".join(order), "abbaab")

    def test_weighting_is_by_time(self):
        stored = json.loads(STORED)

        def layer(share, flops_per_second, speedup):
            figures = stored["benchmark"]["forward"] | {
                "flops_per_second": flops_per_second,
                "speedup": {"lax": speedup},
            }
            return stored | {
                "case": stored["case"] | {"flop_share": share},
                "benchmark": {"forward": figures},
            }

        # One second at 4x and one at 1x: the peer takes five seconds for these two.
        self.assertRegex(
            table.render([layer(90, 90, 4), layer(10, 10, 1)]), "float32 +xla +fwd +2.50x"
        )

    @parameterized.product(layout=["channels_last", "channels_first"], mode=["zeros", "reflect"])
    def test_the_lax_peer_computes_the_same_layer(self, layout, mode):
        case = harness.case(
            size=[6, 7],
            padding=[[2, 0], 1],
            padding_mode=mode,
            layout=layout,
            stride=2,
            groups=2,
            bias=True,
            residual=True,
            activation=["leaky_relu", 0.5],
        )
        arrays = case.make_arrays("dyadic")
        self.assert_values(peers.plain_lax(case.spec())(arrays), case.function(None)(arrays))


if __name__ == "__main__":
    absltest.main()
