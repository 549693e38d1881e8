"""The commands under faults: hangs, full disks, damaged files and absurd values."""

import errno
import json
import os
import pathlib
import subprocess
import sys
from unittest import mock

import commands
import harness
from absl.testing import absltest, parameterized

from jaxconv.check.problems import KINDS
from jaxconv.sweep import runner, schedule
from jaxconv.sweep.worker import WorkerHung

SIZES = "size = [9]\nin_channels = 2\nout_channels = 3\nkernel = 1\n"
CASE = f"[[case]]\nname = 'small'\n{SIZES}implementations = ['xla']\n"
EXACT = CASE + "numerics.accumulate = 'sequential'\npatterns = ['dyadic']\n"
LONG = "n" * 300
KERNELS = """
import threading, time

def hangs(x, w):
    time.sleep(600)

def leaves_a_thread(x, w):
    threading.Thread(target=time.sleep, args=[600]).start()
    print("from the kernel", end="")
    return x @ w[0]
"""


class HangTest(commands.InFolder):
    @harness.exhaustive
    def test_from_a_shell(self):
        pathlib.Path("kernels.py").write_text(KERNELS)
        names = "--implementations=kernels:leaves_a_thread,kernels:hangs,kernels.py:leaves_a_thread"
        command = [sys.executable, "-m", "jaxconv", "sweep", self.write(CASE), names, "--timeout=3"]
        environment = os.environ | {"PYTHONPATH": str(commands.ROOT)}
        done = subprocess.run(
            [*command, "--out", self.out],
            capture_output=True,
            text=True,
            env=environment,
            timeout=300,
        )
        self.assertEqual(done.returncode, 1, done.stderr)
        self.assertEqual([each["status"] for each in self.records()], ["pass", "error", "pass"])
        self.assertRegex(done.stdout, "(?s)from the kernel.*hangs: .*after 3 seconds.*--timeout")

    def test_a_result_is_saved_before_the_next_implementation_starts(self):
        def check(problem, name):
            saved.append(len(self.records()))
            return honest(problem, name)

        saved, honest = [], runner.check
        with mock.patch.object(runner, "check", check):
            self.assertEqual(self.sweep(CASE, "--implementations=xla,im2col,reference")[0], 0)
        self.assertEqual(saved, [0, 1, 2])

    @parameterized.parameters((WorkerHung("hung"), 1, "error"), (KeyboardInterrupt, 130, "pass"))
    def test_checks_are_saved_though_the_timing_never_ends(self, fault, status, recorded):
        with mock.patch.object(runner, "time_together", side_effect=fault):
            self.assertEqual(self.sweep(CASE, "--benchmark")[0], status)
        (record,) = self.records()
        self.assertEqual((record["status"], record["checks_run"]), (recorded, 2))

    def test_a_user_s_function_has_a_limit_by_default(self):
        sweep = schedule.Sweep(worker := mock.Mock(), {}, None, None, None, None)
        worker.call.side_effect = WorkerHung("hung")
        problem = KINDS["rms_norm"](name="n", size=1, channels=1, implementations=["a:b"])
        with self.assertRaisesRegex(Exception, "'a:b' cannot be loaded: hung"):
            sweep.run([problem], needs_digests=False)
        self.assertEqual(worker.call.call_args.kwargs, {"timeout": 600})


class DiskTest(commands.InFolder):
    def test_a_disk_that_fills_stops_the_sweep_and_loses_nothing(self):
        def fsync(descriptor):
            if len(self.records()) == 2:
                os.truncate(descriptor, self.out.stat().st_size - 100)
                raise OSError(errno.ENOSPC, "No space left on device")

        text = CASE + "grid.seed = [1, 2, 3]"
        with mock.patch.object(os, "fsync", fsync):
            status, printed = self.sweep(text)
        self.assertEqual(status, 2)
        self.assertRegex(printed, "(?s)2 pass.*No space left on device.*--resume")
        status, printed = self.sweep(text, "--resume")
        self.assertEqual((status, printed.count("(resumed)"), len(self.records())), (0, 1, 3))

    def test_no_partial_file_of_digests_is_left(self):
        config, full = self.write(EXACT), OSError(errno.ENOSPC, "No space left on device")
        with mock.patch.object(pathlib.Path, "write_text", side_effect=full):
            self.expect(2, "d.json: .*No space left", f"digests {config} --out d.json")
        self.assertFalse(os.path.exists("d.json"))

    @parameterized.parameters(
        (f"sweep CONFIG --out {LONG}", "--out=.*too long"),
        (f"sweep CONFIG --write_digests {LONG}", "--write_digests=.*too long"),
        (f"sweep CONFIG --benchmark --plot {LONG}.png", "--plot=.*too long"),
        (f"sweep CONFIG --digests {LONG}", "is not a file"),
        (f"sweep {LONG}", "is not a file"),
        (f"digests CONFIG --out {LONG}", "--out=.*too long"),
        (f"generate CONFIG --out {LONG}", "--out=.*too long"),
        (f"tune CONFIG --interpret --out {LONG}", "cannot be used.*too long"),
        (f"verify CONFIG --dumps {LONG}", "--dumps=.*too long"),
        (f"verify CONFIG --x {LONG}", "is not a file"),
        ("sweep CONFIG --out .", "not a regular file"),
    )
    def test_a_name_that_cannot_be_used(self, command, message):
        self.expect(2, message, command.replace("CONFIG", self.write(EXACT)))

    def test_a_bug_does_not_exit_as_a_mismatch_would(self):
        with mock.patch.object(runner, "environment", side_effect=KeyError("planted")):
            self.expect(2, "(?s)a bug in jaxconv.*KeyError: 'planted'", "sweep quick")


class DamagedFileTest(commands.InFolder):
    def setUp(self):
        super().setUp()
        self.config, self.digests = self.write(EXACT), pathlib.Path("digests.json")
        self.command = f"sweep {self.config} --digests digests.json --out {self.out} --resume"
        self.expect(0, "", f"digests {self.config} --out digests.json")

    def test_a_result_with_a_renamed_pattern_is_run_again(self):
        self.expect(0, "", self.command)
        self.out.write_text(self.out.read_text().replace('{"dyadic":', '{"diadic":'))
        self.expect(0, "small: xla pass\n", self.command)
        self.expect(0, r"\(resumed\)", self.command)

    def test_any_value_in_a_result_is_read_or_refused(self):
        self.expect(0, "", self.command)
        (record,), statuses = self.records(), set()
        values = ["[]", "{}", '{"a": []}', "null", '"x"', "9" * 400, "9" * 5000, "[" * 10**5]
        self.enter_context(mock.patch.object(runner, "check", side_effect=WorkerHung("rerun")))
        for key in record:
            for value in values:
                line = json.dumps(record | {key: "VALUE"}).replace('"VALUE"', value) + "\n"
                self.out.write_text(line)
                status, printed = self.run_cli(*self.command.split())
                statuses.add(status)
                self.assertRegex(printed, "line 1 .*remove that line" if status == 2 else " pass, ")
                self.assertStartsWith(self.out.read_text(), line)
        self.assertEqual(statuses, {0, 1, 2})

    @parameterized.parameters(
        (
            '"output"',
            '"gradient of x": "0", "output"',
            1,
            "never produced 1 .*dyadic gradient of x",
        ),
        ('"dyadic"', '"ones": {}, "dyadic"', 2, "never check, for case 'small' on 'ones'"),
        ('"small"', '"gone": {"dyadic": {}}, "small"', 2, "never check, for case 'gone'"),
    )
    def test_a_stored_digest_that_is_never_produced(self, old, new, status, message):
        self.digests.write_text(self.digests.read_text().replace(old, new))
        self.expect(status, message, self.command)


class AbsurdValueTest(commands.InFolder):
    @parameterized.parameters("digests", "generate")
    def test_a_case_too_large_for_memory_is_refused_at_once(self, command):
        config = self.write(EXACT + EXACT.replace("small", "huge").replace("[9]", str([10**7] * 3)))
        self.expect(2, "^jaxconv: .*'huge' has .* too many for", f"{command} {config} --out made")
        self.assertFalse(os.path.exists("made"))

    @parameterized.parameters(
        (CASE + "activation = ['leaky_relu', HUGE]", "activation="),
        (CASE + "norm.eps = HUGE", "eps="),
        (CASE + "flop_share = HUGE", "flop_share="),
        ("[[rms_norm]]\nsize = 1\nchannels = 1\neps = HUGE", "eps="),
        (
            "[[contraction]]\nsubscripts = 'k,k'\na_shape = [1]\nb_shape = [1]\nalpha = HUGE",
            "alpha=",
        ),
        (
            "[[contraction]]\nsubscripts = 'k,k'\na_shape = [1]\nb_shape = [1]\nbeta = [1, HUGE]",
            "beta=",
        ),
    )
    def test_a_number_too_large_for_a_float(self, text, message):
        self.expect(2, f"{message}.*; pass", f"sweep {self.write(text.replace('HUGE', '9' * 400))}")


if __name__ == "__main__":
    absltest.main()
