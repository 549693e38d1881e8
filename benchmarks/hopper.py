"""Checks and times "xla", and checks and tunes the kernels, on a Hopper GPU within ten minutes.

python -m benchmarks.hopper FOLDER             Writes each stage's log and the record there.
python -m benchmarks.hopper FOLDER --rehearse  The same stages on a CPU, on tiny shapes.
"""

import concurrent.futures
import json
import os
import pathlib
import signal
import subprocess
import sys
import time

from jaxconv.dispatch import records
from jaxconv.spec.target import Target
from jaxconv.sweep import config
from jaxconv.sweep.tune import candidates, table

ROOT = pathlib.Path(__file__).parents[1]
SECONDS = 570
_LAST_CANDIDATE_SECONDS = 30
PYTEST = ("pytest", "-q", "-p", "no:cacheprovider")
ASSUMPTIONS = "tests/back_ends/assumptions_test.py::AssumptionsTest::test_"
DEFAULT_PATH = {
    "preset tests": ("tests/back_ends/native_test.py", "-k", "FieldsTest or int8"),
    "default gradient tests": ("tests/ops/gradients_test.py", "-k", "not pallas"),
}
TESTS = {
    "forward tests": "tests/back_ends/kernel_test.py::RunTest",
    "config tests": "tests/back_ends/tiling_test.py::EveryConfigTest",
    "gradient tests": "tests/back_ends/kernel_gradients_test.py::RunTest",
    "wgmma tests": "tests/back_ends/wgmma_test.py::KernelTest",
    "stream tests": "tests/ops/causal_conv_test.py::StreamTest",
}


class Stages:
    def __init__(self, folder):
        self.folder, self.start, self.passed = folder, time.monotonic(), {}
        self.environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

    @property
    def seconds_left(self):
        return SECONDS - (time.monotonic() - self.start)

    def run(self, name, limit, *module):
        """Runs a stage in a process group of its own, so that a hung kernel can be ended."""
        with (self.folder / f"{name.replace(' ', '_')}.log").open("w") as log:
            options = {"cwd": ROOT, "env": self.environment, "stdout": log, "stderr": log}
            command = [sys.executable, "-m", *map(str, module)]
            with subprocess.Popen(command, start_new_session=True, **options) as process:
                try:
                    process.wait(min(limit, self.seconds_left))
                except subprocess.TimeoutExpired:
                    print(f"\n{name} ran out of time.", file=log)
                finally:
                    if process.poll() is None:
                        os.killpg(process.pid, signal.SIGKILL)
        self.passed[name] = process.returncode == 0
        print(f"{name}: {'pass' if self.passed[name] else 'FAIL'}", flush=True)

    def together(self, limit, commands):
        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda name: self.run(name, limit, *commands[name]), commands))


def tuned(path, name):
    """Returns each of the config's candidates that has a record, with that record."""
    saved = records.FORMAT.read(path)[0] if path.exists() else []
    found = {(record.problem, record.config): record for record in saved}
    every = (c for case in config.load(name) for c in candidates.of(case, Target("cuda"), 10_000))
    return [(c, found[c.key, c.config]) for c in every if (c.key, c.config) in found]


def targets(timings, fused, plain):
    """Yields each target's name, its goal, and what was reached."""
    rows = [json.loads(line)["seconds"] for line in timings]
    for name, goal in (("preset", 0.97), ("default", "no goal")):
        least = min((row["lax"] / row[name] for row in rows), default=None)
        yield f"least speed of the {name} over lax, in {len(rows)} timings", goal, least
    forward, norms, both = (
        [row for row in table.best(results) if row.kind == kind]
        for results, kind in (
            (fused, "forward"),
            (fused, "rms_norm"),
            (plain, "forward and backward"),
        )
    )
    cases = ((row.rate, row.candidate.problem) for row in forward)
    wide = [rate for rate, case in cases if case.out_channels >= 192 and case.flop_share > 10]
    yield (
        "fused forward, over the faster peer",
        1.25,
        forward and table.weighted_speedup(forward),
    )
    yield "forward and backward, likewise", 1.1, both and table.weighted_speedup(both)
    yield "least TFLOP/s of the main 192- and 384-channel layers", 550, wide and min(wide)
    yield "least TB/s of rms_norm", 2.4, norms and min(row.rate for row in norms)


def main(folder, *flags):
    if flags not in ((), ("--rehearse",)) or folder.startswith("-"):
        return __doc__
    folder = pathlib.Path(folder).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    stages, record = Stages(folder), folder / "tuning.jsonl"
    configs, digests, tests = (
        ["wan_fused", "wan_full"],
        ("portable", "--digests", "portable"),
        ("-m", ""),
    )
    if flags:  # CI runs the tests and the digests in full elsewhere.
        configs = [str(ROOT / "tests/fixtures/rehearsal.toml")] * 2
        digests, tests = (*digests, "--help"), ("--collect-only",)
    else:
        stages.run(
            "gpu", 60, *PYTEST, "--require_hopper", "--collect-only", ASSUMPTIONS + "aliasing"
        )
        if not stages.passed["gpu"]:
            return f"JAX sees no Hopper GPU; see {folder / 'gpu.log'}."
    # The whole models take minutes to compile, so they start now, and share the CPUs with the rest.
    models = {
        f"{name} digest": ("benchmarks.portable_models", "--help" if flags else name)
        for name in ("wan", "resnet18", "adam")[: 1 if flags else 3]
    }
    whole = concurrent.futures.ThreadPoolExecutor(1).submit(stages.together, 330, models)
    # What every user gets comes first, and then whether the kernels run at all.
    names = ("the_plain_kernel_runs", "aliasing", "weight_gradient_aliasing", "clusters")
    first = {name: (*PYTEST, *tests, *paths) for name, paths in DEFAULT_PATH.items()}
    stages.together(90, first | {name: (*PYTEST, ASSUMPTIONS + name) for name in names})
    timings = folder / "against_lax.jsonl"
    timings.touch()
    layers = configs[:1] if flags else ()
    stages.run("against lax", 150, "benchmarks.against_lax", timings, "120", *layers)
    if not (stages.passed["aliasing"] and stages.passed["weight_gradient_aliasing"]):
        print("Going on with JAXCONV_NO_ALIASING=1, which you should set on this GPU too.")
        stages.environment["JAXCONV_NO_ALIASING"] = "1"
    checks = {name: (*PYTEST, *tests, path) for name, path in TESTS.items()}
    checks["digests"] = ("jaxconv", "sweep", *digests)
    stages.together(120, checks)
    # If this passes, its record lets accumulate="h100" run the kernel.
    emulation = ("--help",) if flags else ("--rounds=1", "--candidates=1", f"--out={record}")
    stages.run("tensor-core bits", 75, "jaxconv", "tune", "wgmma", *emulation)
    whole.result()
    options = ["--interpret", "--rounds=1", "--candidates=1"] if flags else ["--rounds=5"]
    for kind, name, share in zip(("fused", "plain"), configs, (0.5, 1), strict=True):
        seconds = share * stages.seconds_left
        budget = f"--budget={max(int(seconds) - _LAST_CANDIDATE_SECONDS, 1)}"
        command = ("jaxconv", "tune", name, budget, f"--out={record}", *options)
        stages.run(f"{kind} tuning", seconds, *command)

    results = [tuned(record, name) for name in configs]
    lines = [table.render(each, each[0][1].device) + "\n" for each in results if each]
    for name, goal, reached in targets(timings.read_text().splitlines(), *results):
        lines.append(f"{name}: {f'{reached:.4g}' if reached else 'not measured'}, of {goal}")
    lines += [f"{name}: {'pass' if ok else 'FAIL'}" for name, ok in stages.passed.items()]
    (folder / "summary.txt").write_text("\n".join(lines) + "\n")
    print("", *lines, sep="\n")
    return int(not all(stages.passed.values()))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
