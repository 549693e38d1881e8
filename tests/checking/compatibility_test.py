"""Files that commit 8ef7a26 wrote still open, and the spellings of its flags still work."""

import dataclasses
import json
import pathlib
import shutil
from unittest import mock

import commands
from absl.testing import absltest, parameterized

from jaxconv.check.problems import KINDS
from jaxconv.cli import main, sweep, tune, verify
from jaxconv.dispatch import records
from jaxconv.sweep import config, runner
from jaxconv.sweep.tune import attempt

RELEASED = commands.ROOT / "tests/fixtures/released"


NONE_STORED = ("im2col", "group_norm", "causal_conv_transpose")


class StoredFilesTest(commands.InFolder):
    def setUp(self):
        super().setUp()
        shutil.copytree(RELEASED, self.folder, dirs_exist_ok=True)

    @parameterized.parameters(
        ("config.toml --digests digests.json", 5), ("layers.toml --benchmark", 2)
    )
    def test_resume_recognises_every_case(self, arguments, count):
        stored = self.records()[0]["environment"]
        self.enter_context(mock.patch.object(runner, "environment", lambda _: stored))
        status, printed = self.run_cli("sweep", *arguments.split(), "--out", self.out, "--resume")
        self.assertEqual((status, printed.count("(resumed)")), (0, count))
        self.assertEqual(self.out.read_bytes(), (RELEASED / "results.jsonl").read_bytes())

    def test_the_oracle_makes_the_same_digests(self):
        self.expect(0, "", "digests config.toml --out new.json")
        self.assertEqual(*(pathlib.Path(name).read_text() for name in ("new.json", "digests.json")))

    def test_a_new_record_has_the_same_fields(self):
        self.expect(0, "", "sweep layers.toml --out new.jsonl")
        lines = pathlib.Path("new.jsonl").read_text().splitlines()
        for new, old in zip(map(json.loads, lines), self.records()[-2:], strict=True):
            self.assertEqual(list(new), list(old))
            added = dict.fromkeys(new["case"].keys() - old["case"].keys())
            self.assertEqual((new["case"], new["digest"]), (old["case"] | added, old["digest"]))

    @parameterized.parameters(*(pair for pair in KINDS.items() if pair[0] not in NONE_STORED))
    def test_a_new_key_leaves_digests_alone(self, heading, kind):
        fields = [("flag", bool, False), ("table", dict, dataclasses.field(default_factory=dict))]
        later = dataclasses.make_dataclass(
            "Later", fields, bases=(kind,), frozen=True, kw_only=True
        )
        with mock.patch.dict(KINDS, {heading: later}):
            problems = config.load("config.toml") + config.load("layers.toml")
        self.assertEqual([p.digest() for p in problems], [r["digest"] for r in self.records()])
        changed = next(dataclasses.replace(p, flag=True) for p in problems if type(p) is later)
        self.assertNotIn(changed.digest(), [record["digest"] for record in self.records()])

    def test_tuning_goes_on_from_its_records(self):
        (first, *_), faults = records.FORMAT.read(pathlib.Path("tuning.jsonl"))
        self.assertEmpty(faults)
        self.enter_context(mock.patch("jax.__version__", first.jax))
        self.enter_context(mock.patch.object(records, "KERNEL_VERSION", first.kernel_version))
        tried = self.enter_context(mock.patch.object(attempt, "attempt"))
        self.expect(0, "2 pass", "tune layers.toml --out tuning.jsonl --interpret --candidates 1")
        tried.assert_not_called()

    def test_a_generated_folder_verifies_and_is_written_alike(self):
        self.expect(0, "100.0% equal", "verify generated --y generated/expected.safetensors")
        self.expect(0, "", "generate generated/problem.toml --out new --format safetensors")
        for old in pathlib.Path("generated").iterdir():
            new = pathlib.Path("new", old.name)
            if old.suffix == ".safetensors":
                self.assertEqual(*(verify.Dump(each, "x").read().tobytes() for each in (new, old)))
            else:
                self.assertEqual(new.read_text(), old.read_text())


class SpellingTest(commands.InFolder):
    @parameterized.parameters(
        ("sweep c -out f -resume", {"config": "c", "out": "f", "resume": True}),
        ("--out=f --resume=true sweep c", {"config": "c", "out": "f", "resume": True}),
        ("sweep --resume c --noresume --nohelp", {"resume": False}),
        ("sweep c --resume=0 --benchmark=T", {"resume": False, "benchmark": True}),
        ("sweep c --rounds 3 --rounds=0x10", {"rounds": 16}),
        ("sweep c --defaults a=1 -defaults=b=2", {"defaults": ["a=1", "b=2"]}),
        ("sweep -- '--dt=f16 ic2oc3iw5kw3'", {"config": "--dt=f16 ic2oc3iw5kw3"}),
        ("sweep c --flagfile flags", {"out": "a b", "resume": True}),
        ("sweep c --undefok=old --old=1 --noold", {"config": "c"}),
        ("tune c --compile-only", {"compile_only": True}),
        ("tune c --compile_only --nocompile-only", {"compile_only": False}),
        ("verify --beta -2 --padding -1,0 -x f", {"beta": -2, "padding": [-1, 0], "x": "f"}),
        ("verify --subscripts ik,kj --nosaturate", {"subscripts": "ik,kj", "saturate": False}),
    )
    def test_flags(self, command, expected):
        pathlib.Path("flags").write_text("# A comment\n--out=a b\n\n// Another\n--resume\n")
        run = mock.Mock(return_value=0)
        for module in (sweep, tune, verify):
            self.enter_context(mock.patch.object(module, "run", run))
        self.expect(0, "", command)
        self.assertEqual({key: getattr(*run.call_args.args, key) for key in expected}, expected)

    @parameterized.parameters(
        ("", "required: COMMAND"),
        ("swep quick", "invalid choice: 'swep'"),
        ("sweep quick --out", "--out needs a value"),
        ("sweep quick --resume=maybe", "not true or false"),
        ("sweep quick --timeout 0", "'0' is not a positive integer"),
        ("digests portable --out f --benchmark", "no flag --benchmark"),
    )
    def test_mistakes(self, command, message):
        self.expect(2, message, command)

    @parameterized.parameters("", *main.COMMANDS)
    def test_help(self, command):
        self.expect(0, f"usage: jaxconv {command}", f"{command} -help")

    def test_a_path_in_the_old_folder_of_configs_finds_the_bundled_one(self):
        self.assertEqual(config.load("configs/quick.toml"), config.load("quick"))


if __name__ == "__main__":
    absltest.main()
