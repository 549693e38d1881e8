"""`jaxconv tune`, its records, and the calls that read them."""

import dataclasses
import json
import os
import pathlib
import pickle
import subprocess
import sys
import time
import types
from unittest import mock

import commands
import harness
import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized
from jax.experimental import io_callback

import jaxconv
from jaxconv.check.problems import RmsNormProblem
from jaxconv.dispatch import records, target
from jaxconv.dispatch.implementations import IMPLEMENTATIONS
from jaxconv.pallas import choice
from jaxconv.pallas.tiling import TileConfig
from jaxconv.sweep import config
from jaxconv.sweep.tune import attempt as tuner
from jaxconv.sweep.worker import Worker, WorkerDied, WorkerHung

ROOT = pathlib.Path(__file__).parents[2]
CASE = """
[[case]]
name = "small"
size = [8, 16]
in_channels = 32
out_channels = 32
kernel = [2, 1]
dtype = "bfloat16"
"""
H100_MODE = "numerics = { accumulate = 'h100', out_dtype = 'float32' }"
# A record in version 1 of the format, for CASE, with made-up times. Never regenerate it.
STORED = json.loads((ROOT / "tests/fixtures/tuning_v1.jsonl").read_text())
GPU = types.SimpleNamespace(compute_capability="9.0", device_kind="Test GPU", core_count=132)
PASSED = {"status": "pass", "seconds": 1.0, "peer_seconds": {"xla": 3.0, "lax": 2.0}}


class TuneTest(commands.TestCase):
    def tune(self, text, *flags):
        self.enter_context(mock.patch("jaxconv.cli.parser.torch_python", lambda _: None))
        return self.run_cli("tune", self.write(text), f"--out={self.out}", "--interpret", *flags)

    def plant(self, fault):
        honest = IMPLEMENTATIONS["pallas"]

        def forward(operands, spec, at):  # XLA stands in for the kernel, to save time.
            io_callback(lambda: None, None, ordered=True)  # The effect that a kernel declares.
            return [fault(IMPLEMENTATIONS["xla"].forward(operands, spec, at)[0], operands)]

        self.enter_context(mock.patch.dict(tuner._shared, clear=True))
        self.enter_context(
            mock.patch.dict(IMPLEMENTATIONS, pallas=dataclasses.replace(honest, forward=forward))
        )

    @parameterized.parameters(
        (lambda y, _: y.at[0, 3, 7].set(jnp.nan), ["fail", "fail"], "dyadic"),
        (
            lambda y, a: y * jnp.where((a.x % 0.25).any(), 1.05, 1).astype(y.dtype),
            ["fail"] * 2,
            "normal",
        ),
        (lambda y, _: y[:, :99999].reshape(3), ["error", "error"], "reshape"),
    )
    @harness.sampled(3)
    def test_a_wrong_candidate_is_recorded_and_never_timed(self, fault, statuses, message):
        self.plant(fault)
        status, printed = self.tune(CASE, "--candidates=2")
        self.assertEqual((status, [each["status"] for each in self.records()]), (1, statuses))
        self.assertEqual({each["seconds"] for each in self.records()}, {None})
        self.assertIn(message, printed)

    @harness.exhaustive
    def test_a_config_that_changes_a_bit_fails(self):
        def nudge(y, operands):
            seen.setdefault("first", choice.forced_config.value)
            is_odd = (operands.x % 0.25).any() & (choice.forced_config.value != seen["first"])
            return y * jnp.where(is_odd, 1 + 2**-23, 1)

        seen = {}
        self.plant(nudge)
        _, printed = self.tune(
            CASE + "numerics.out_dtype = 'float32'", "--candidates=2", "--rounds=1"
        )
        self.assertEqual([each["status"] for each in self.records()], ["pass", "fail"])
        self.assertIn("against the first candidate", printed)

    @parameterized.parameters(False, True)
    @harness.exhaustive
    def test_a_kernel_must_give_the_bits_of_the_h100_mode(self, flushes):
        least = jnp.finfo("float32").tiny if flushes else 0
        self.plant(lambda y, _: jnp.where(jnp.abs(y) < least, 0, y))
        status, printed = self.tune(CASE + H100_MODE, "--candidates=1", "--rounds=1")
        self.assertEqual(status, flushes, printed)
        self.assertEqual("subnormal data" in printed, flushes)
        self.assertIn("h100:bfloat16", self.records()[0]["problem"])

    def test_crashes_and_hangs_are_skipped_and_a_second_run_goes_on(self):
        outcomes = [WorkerDied("died"), WorkerHung("hung"), PASSED, KeyboardInterrupt, PASSED]
        with mock.patch.object(tuner, "attempt", side_effect=outcomes):
            self.assertEqual(self.tune(CASE, "--candidates=4")[0], 130)
            with self.out.open("a") as file:
                file.write('{"format": "jaxconv-tuning", "vers')
            status, printed = self.tune(CASE, "--candidates=4")
        found, faults = records.FORMAT.read(self.out)
        self.assertEqual([each.status for each in found], ["error", "timeout", "pass", "pass"])
        self.assertEqual((status, faults), (1, []))  # The line that was cut short is dropped.
        self.assertIn("2.00x lax", printed)

    @parameterized.parameters(
        ({"status": "fail", "message": "ruled out"}, 1, "FAIL ruled out"),
        ({"peer_seconds": {}}, 0, "line 1 has peer_seconds={}"),
    )
    def test_a_second_run_reads_an_edited_record(self, changes, expected, message):
        with mock.patch.object(tuner, "attempt", return_value=PASSED):
            self.tune(CASE, "--candidates=1")
            self.out.write_text(json.dumps(self.records()[0] | changes))
            status, printed = self.tune(CASE, "--candidates=1")
        self.assertEqual(status, expected)
        self.assertIn(message, printed)

    def test_the_budget_goes_to_the_largest_share_first(self):
        text = (
            CASE + "flop_share = 1" + CASE.replace("small", "main") + "flop_share = 90\nbatch = 2"
        )
        clock = [0]

        def attempt(*_):
            clock[0] += 6
            return PASSED

        with (
            mock.patch.object(tuner, "attempt", attempt),
            mock.patch("jaxconv.sweep.tune.schedule.time", mock.Mock(monotonic=lambda: clock[0])),
        ):
            _, printed = self.tune(text, "--budget=10")
        self.assertEqual([each["name"] for each in self.records()], ["main", "main"])
        self.assertIn("1 cases left", printed)

    def test_the_worker_ends_a_call_that_hangs(self):
        worker = Worker()
        self.addCleanup(worker.stop)
        with self.assertRaisesRegex(WorkerHung, "after 0.1 seconds"):
            worker.call(time.sleep, 600, timeout=0.1)
        self.assertEqual(worker.call(abs, -2), 2)

    def test_the_target_can_be_sent_from_the_worker(self):
        here = tuner.find_target(tuner.Settings(1, None, interprets=True))
        self.assertEqual(pickle.loads(pickle.dumps(here)), here)

    def test_bad_input(self):
        self.out.write_text("my notes")
        self.assertRegex(self.tune(CASE)[1], "is not a tuning record")
        self.assertEqual(self.out.read_text(), "my notes")
        self.assertRegex(self.tune(CASE, "--compile-only")[1], "--out is for running")
        self.out.unlink()
        self.assertEqual(self.tune(CASE + "groups = 2")[0], 1)
        with jax.default_device(harness.devices()[0]):
            status, printed = self.run_cli("tune", self.write(CASE))
        self.assertEqual(status, 2)
        self.assertRegex(printed, "needs a Hopper GPU.*--compile_only")

    def test_compile_only(self):
        harness.require_compiler(self)
        status, printed = self.run_cli("tune", self.write(CASE), "--compile-only", "--candidates=2")
        self.assertEqual(status, 0, printed)
        self.assertRegex(
            printed, r"(?s)a model(.*FLOP per byte.*\d+ registers.* 0 bytes spilled){2}"
        )

    @harness.exhaustive
    def test_a_rehearsal_of_the_run_on_a_gpu(self):
        command = [sys.executable, "-m", "benchmarks.hopper", self.folder, "--rehearse"]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        logs = "".join(path.read_text()[-2000:] for path in self.folder.glob("*.log"))
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr + logs)
        self.assertNotIn("not measured", done.stdout)
        self.assertIn("say nothing about a GPU", (self.folder / "summary.txt").read_text())


class DispatchTest(commands.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(mock.patch.dict(os.environ, JAXCONV_TUNING_DIR=str(self.folder)))
        self.enter_context(mock.patch.object(target, "local_gpu", lambda: GPU))
        self.addCleanup(records.passed.cache_clear)
        (self.case,) = config.load(self.write(CASE))

    def save(self, *changes, path=None):
        current = STORED | {"jax": jax.__version__, "kernel_version": records.KERNEL_VERSION}
        (path or self.out).write_text(
            "".join(json.dumps(current | each) + "\n" for each in changes)
        )
        records.passed.cache_clear()
        jax.clear_caches()

    def chosen(self, **changes):
        return self.case.explain(None, platform="cuda", **changes).implementation

    def kernels(self, function, *shapes):
        text = jax.jit(function).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()
        return text.count("custom_call @mosaic_gpu")

    def test_the_fastest_passing_config_is_used(self):
        other = STORED["config"] | {"aliased": False}
        failed = {"config": other | {"rows": 16}, "status": "fail", "seconds": None}
        self.save({"config": other, "seconds": 9}, {}, failed)
        explanation = self.case.explain(None, platform="cuda")
        self.assertEqual(explanation.plan.cost.config, str(TileConfig(**STORED["config"])))
        self.assertIn("tuning record", explanation.why_not["xla"])
        self.assertEqual(self.kernels(self.case.function(None), self.case.shapes()), 1)
        self.assertEqual(self.case.explain(None, platform="tpu").implementation, "xla")
        self.assertEqual(self.chosen(activation="relu"), "xla")

    @parameterized.parameters(
        {"beats_xla": False}, {"device": "Another GPU"}, {"config": STORED["config"] | {"rows": 3}}
    )
    def test_other_records_leave_the_default_alone(self, **changes):
        self.save(changes)
        self.assertEqual(self.chosen(), "xla")

    def test_gradients_and_norms_follow_their_own_records(self):
        norm = RmsNormProblem(name="norm", size=[9], channels=16)
        problems = (records.problem_of(self.case.spec(), True), records.problem_of(norm.spec()))
        arguments = (self.case.gradient_function(None), self.case.shapes(), self.case.output_type())
        self.save({})
        self.assertEqual(self.kernels(*arguments), 0)
        self.save(*({"problem": problem, "config": None} for problem in problems))
        self.assertEqual(self.kernels(*arguments), 2)
        self.assertEqual(self.kernels(lambda a: norm.function("xla")(a), norm.shapes()), 0)
        self.assertEqual(self.kernels(lambda a: jaxconv.rms_norm(**a), norm.shapes()), 1)

    @harness.exhaustive
    def test_a_default_call_s_gradient_uses_the_fused_kernels(self):
        layer = dataclasses.replace(
            self.case, bias=True, residual=True, norm=True, activation="silu"
        )

        def kernels(implementation):
            def both(arrays, cotangent):
                y, pull_back = jax.vjp(layer.function(implementation), arrays)
                return y, pull_back(cotangent)

            return self.kernels(both, layer.shapes(), layer.output_type())

        forward = {"problem": records.problem_of(layer.spec())}
        backward = {"problem": records.problem_of(layer.spec(), True), "config": None}
        of_sums = backward | {"problem": records.problem_of(self.case.spec(), True)}
        # The sums with the bias and residual, the norm, its backward pass, and the two gradients.
        self.assertEqual(kernels("pallas"), 5)
        for saved, count in (
            ([forward, backward], 5),
            ([forward, of_sums], 5),  # As the first release recorded it.
            ([forward, backward | {"beats_xla": False}], 0),
        ):
            self.save(*saved)
            self.assertEqual(kernels(None), count)

    def test_a_record_serves_another_batch_size_or_length(self):
        def chosen(**changes):
            layer = dataclasses.replace(self.case, **changes)
            return layer.explain(None, platform="cuda").implementation

        large = records.problem_of(dataclasses.replace(self.case, batch=64).spec())
        self.save({}, {"problem": large, "beats_xla": False})
        self.assertEqual([chosen(batch=3), chosen(size=[20, 16])], ["pallas"] * 2)
        others = chosen(batch=40), chosen(size=[8, 24]), chosen(out_channels=64)
        self.assertEqual(others, ("xla",) * 3)

    def test_one_record_of_the_h100_mode_serves_every_layer_of_its_type(self):
        (checked,) = config.load(self.write(CASE + H100_MODE))
        other = dataclasses.replace(checked, in_channels=96, norm=True, activation="silu")

        def chosen(layer):
            return layer.explain(None, platform="cuda").implementation

        self.save({})
        self.assertEqual(chosen(checked), "xla")
        plain = STORED["config"] | {"aliased": False, "cluster": 1}
        record = {"problem": records.problem_of(checked.spec()), "config": plain}
        self.save(record)
        self.assertEqual((chosen(other), self.chosen()), ("pallas", "xla"))
        self.assertRegex(other.explain(None, platform="cuda").plan.cost.config, "registers$")
        self.assertEqual(self.kernels(other.function(None), other.shapes()), 1)
        for changes in ({"dtype": "float16"}, {"accumulate": "b200"}, {"order": {"split_k": 2}}):
            self.assertEqual(chosen(other.changed(**changes)), "xla")
        failed = {"problem": records.problem_of(other.spec()), "status": "fail", "seconds": None}
        self.save(record, failed)
        self.assertEqual(chosen(checked), "xla")

    def test_a_user_s_record_overrules_a_shipped_one(self):
        shipped = self.folder / "shipped"
        shipped.mkdir()
        self.enter_context(mock.patch.object(records, "SHIPPED", shipped))
        self.save({}, path=shipped / "gpu.jsonl")
        self.assertEqual(self.chosen(), "pallas")
        self.save({"status": "timeout", "seconds": None})
        self.assertEqual(self.chosen(), "xla")

    @parameterized.parameters(
        ({"jax": "0.1"}, "for JAX 0.1"),
        ({"kernel_version": 0}, "kernel version 0"),
        ({"version": 2}, "line 1 has version=2, not 1"),
        ({"version": "1"}, "line 1 has version='1', not 1"),
        ({"kernel_version": "1"}, "kernel_version='1', not an integer"),
        ({"status": "Pass"}, "status='Pass', not one of pass,"),
        ({"seconds": float("nan")}, "seconds=nan, not a positive number"),
        ({"peer_seconds": {"xla": 1}}, "not each peer's seconds"),
        ({"beats_XLA": True}, "unknown key 'beats_XLA'"),
        *(
            ({key: value}, f"line 1 has {key}=")
            for key in ("seconds", "config", "peer_seconds", "problem", "status")
            for value in ([], {"a": []})
        ),
    )
    def test_stale_and_damaged_records_are_ignored_with_a_warning(self, changes, message):
        self.save(changes)
        with self.assertWarnsRegex(records.TuningWarning, message):
            self.assertEqual(self.chosen(), "xla")

    @parameterized.parameters(
        (json.dumps(STORED).encode("utf-16"), "line 1 is not UTF-8"),
        (json.dumps([STORED]).encode(), "line 1 is not a JSON object but [{"),
        (b"// exported", "line 1 is not JSON (Expecting value: column 1, '// exported')"),
        (json.dumps(STORED).replace('"name": "small",', "").encode(), "lacks the key 'name'"),
    )
    def test_a_line_that_is_no_record_says_why(self, content, message):
        self.out.write_bytes(content)
        found, (fault,) = records.FORMAT.read(self.out)
        self.assertEmpty(found)
        self.assertIn(message, fault)

    def test_a_file_that_another_program_saved_is_read_alike(self):
        with_points = {key: float(value) for key, value in STORED["config"].items()}
        self.save({"config": with_points})
        self.out.write_bytes(b"\xef\xbb\xbf" + self.out.read_bytes().replace(b"\n", b"\r\n\r\n"))
        self.assertEqual(self.chosen(), "pallas")

    def test_a_file_in_place_of_the_folder_gets_a_warning(self):
        self.save({})
        os.environ["JAXCONV_TUNING_DIR"] = str(self.out)
        with self.assertWarnsRegex(records.TuningWarning, "JAXCONV_TUNING_DIR=.* is not a folder"):
            self.assertEqual(self.chosen(), "xla")

    def test_version_one_opens_whole(self):
        (record,), faults = records.FORMAT.read(ROOT / "tests/fixtures/tuning_v1.jsonl")
        header = {"format": "jaxconv-tuning", "version": 1}
        self.assertEqual((header | dataclasses.asdict(record), faults), (STORED, []))


if __name__ == "__main__":
    absltest.main()
