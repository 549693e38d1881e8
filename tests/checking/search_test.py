"""`jaxconv search` finds planted faults, and shrinks each to its smallest shape."""

import contextlib
import io
import itertools
import math
import pathlib
import re
import shlex

import commands
import harness
import numpy as np
from absl.testing import absltest, parameterized

from jaxconv.check.problems import KINDS
from jaxconv.cli import main
from jaxconv.sweep.search import shapes
from jaxconv.sweep.search.space import Space

SMALL = "--products 2000"
ONLY_BATCH = "--size 4 --in_channels 1 --out_channels 1 --kernel 1 --stride 1 --dilation 1 "
ONLY_BATCH += "--padding 0 --groups 1"
# It copies the right answer, unless x.bin has more than 9 items of 16 bytes.
PROGRAM = """cd "$1"; cp expected.bin y.bin; if [ $(wc -c < x.bin) -gt 144 ]; then %s; fi"""


def right(x, w, stride=(1,), padding=((0, 0),)):
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [(0, 0), *padding, (0, 0)]), len(w), 1
    )
    return np.einsum("nlck,kco->nlo", windows[:, :: stride[0]], w, order="C")


def lone_last_position(x, w, stride, padding):
    y = right(x, w, stride, padding)
    rows = y.reshape(-1, y.shape[-1])
    if len(rows) > 32 and len(rows) % 32 == 1:
        rows[-1] = 0
    return y


def dropped_terms(x, w):
    rows = w.reshape(-1, w.shape[-1])
    rows[len(rows) // 16 * 16 or len(rows) :] = 0
    return right(x, w)


def swapped_padding(x, w, padding):
    return right(x, w, padding=[padding[0][::-1]])


def flipped(x, w):
    return right(x, w[::-1])


def rounded_down_length(x, w, stride):
    return right(x, w, stride)[:, : max((x.shape[1] - len(w) + 1) // stride[0], 1)]


def two_exceptions(x, w):
    if w.shape[-1] > 8:
        raise IndexError("past the tile")
    if w.shape[-1] == 2:
        raise KeyError("another fault")
    return right(x, w)


def only_unit_stride(x, w, stride):
    if stride != (1,):
        raise NotImplementedError("no strides")
    return right(x, w)


def short_product(subscripts, a, b):
    return np.einsum(subscripts, a[:, :64], b[:64])


def short_norm(x, gamma):
    return x / np.sqrt((x[..., :32] ** 2).mean(-1, keepdims=True) + np.float32(1e-8)) * gamma


def search(function, flags=""):
    return f"search {shlex.quote(f'{__file__}:{function}')} {flags}"


def space_of(base=None, rank=None, **fixed):
    return Space(base, fixed, rank=rank, not_taken=(), pattern="normal", most_products=2**16)


def drawn(space, count, seed=0):
    return [space.problem(shape) for shape in itertools.islice(shapes.draw(space, seed), count)]


class ShapesTest(parameterized.TestCase):
    def test_a_seed_gives_the_same_shapes(self):
        first, again, other = (drawn(space_of(rank=1), 6, seed) for seed in (1, 1, 2))
        self.assertEqual(first, again)
        self.assertNotEqual(first, other)

    def test_outputs_and_products_reach_tile_edges_within_the_budget(self):
        found = [each.spec().geometry for each in drawn(space_of(), 200)]
        self.assertLen(set(found), 200)
        self.assertLessEqual(max(each.flops for each in found), 2 * 2**16)
        for sizes in (
            [each.axes[1].out for each in found if each.axes[1].stride > 1],
            [each.positions for each in found if each.positions not in each.y_shape],
            [each.terms for each in found if each.terms not in each.w_shape],
        ):
            self.assertGreaterEqual(len({size for size in sizes if size > 30} & {*shapes.EDGES}), 5)

    @parameterized.parameters(*KINDS)
    def test_every_size_of_every_kind_varies(self, heading):
        kind = KINDS[heading]
        stated = {"size": [6, 6], "subscripts": "n(h+r)c,rco->nho", "chunks": [2, 4]}
        stated |= {"a_shape": [1, 4, 2], "b_shape": [2, 2, 2]}
        keys = dict.fromkeys(kind.required_keys(), 2) | stated | {"name": "test"}
        base = kind(**{key: keys[key] for key in keys if key in kind.config_keys()})
        problems = drawn(space_of(base), 25)
        varied = {k for k in base.definition() if len({str(getattr(p, k)) for p in problems}) > 1}
        options = {"batch", "stride", "dilation", "padding", "output_padding", "groups"}
        expected = {*kind.required_keys(), *options} & {*kind.config_keys()}
        self.assertEqual(varied, expected - {"name", "subscripts"})

    def test_flags_fix_keys(self):
        for problem in drawn(space_of(kernel=[3, 1, 2], groups=3, padding="same"), 10):
            self.assertEqual(problem.spec().geometry.w_shape[:3], (3, 1, 2))
            self.assertEqual((problem.groups, problem.padding), (3, "same"))
        problems = drawn(space_of(subscripts="ik,kj", a_shape=[2, 7]), 10)
        self.assertEqual({(*p.a_shape, p.b_shape[0]) for p in problems}, {(2, 7, 7)})
        self.assertLen({math.prod(p.b_shape) for p in problems}, 10)


class SearchTest(commands.InFolder):
    def shrinks(self, command, smallest, report):
        """Checks the flags that are above their least, the report, and the printed command."""
        status, printed = self.run_cli(*shlex.split(command))
        self.assertEqual(status, 1, printed)
        flags = shlex.split(re.search("Smallest failing shape: (.*)", printed)[1])
        is_least = re.compile(r"--padding=\[\[0,0]]|--(?!padding)\w+=\[?1]?").fullmatch
        self.assertEqual(" ".join(each for each in flags if not is_least(each)), smallest, printed)
        self.assertRegex(printed, report)
        self.assertNotIn("Note:", printed)
        status, again = self.run_cli(*shlex.split(printed.splitlines()[-1])[1:])
        self.assertEqual(status, 1, again)
        self.assertIn("varying nothing", again)
        self.assertIn(re.search("FAIL.*", printed)[0], again)

    @parameterized.parameters(
        ("lone_last_position", "--size=[33]", "Cause: unwritten tail tile: the last 1 of 33"),
        ("dropped_terms", "--in_channels=17", "1 of 1 elements wrong"),
        ("swapped_padding", "--padding=[[1,0]]", "2 of 2 elements wrong"),
        ("flipped", "--size=[2] --kernel=[2]", "larger shape shows why.*\nCause: flipped kernel"),
        ("two_exceptions", "--out_channels=9", "IndexError: past the tile"),
    )
    @harness.sampled(4)
    def test_a_function(self, function, smallest, report):
        self.shrinks(search(function, f"--rank 1 {SMALL}"), smallest, report)

    def test_an_output_of_the_wrong_size(self):
        command = search("rounded_down_length", f"--rank 1 {SMALL}")
        self.shrinks(command, "--size=[3] --stride=[2]", r"got .*\[1, 1, 1], expected .*\[1, 2, 1]")

    def test_a_contraction(self):
        flags = f"--subscripts 'ik,kj->ij' --numerics '{{accumulate=\"fast\"}}' {SMALL}"
        self.shrinks(search("short_product", flags), "--a_shape=[1,65] --b_shape=[65,1]", "wrong")

    def test_a_problem_gives_the_kind_and_rank(self):
        config = self.write("[[rms_norm]]\nsize = [4]\nchannels = 3")
        flags = f"{config} --noclamp --seed 3 {SMALL}"
        self.shrinks(search("short_norm", flags), "--channels=33", "a norm with --rank=1")

    def test_a_right_kernel_passes_and_unsupported_shapes_are_counted(self):
        flags = f"--rank 1 --trials 20 {SMALL}"
        # One shape reads only padding, so that any kernel could pass.
        self.expect(
            0, "padding, stride.\nPASS: 19 ran, and 1 .*\n.*INCONCL", search("right", flags)
        )
        self.expect(0, r"PASS: 10 ran, and 10 .*\n.*no strides", search("only_unit_stride", flags))

    def program(self, fault, flags=""):
        pathlib.Path("my kernel.sh").write_text(PROGRAM % fault)
        return f"search --program \"sh 'my kernel.sh'\" {ONLY_BATCH} --products 200 {flags}"

    @parameterized.parameters(
        ("head -c $(wc -c < x.bin) /dev/zero > y.bin", "FAIL: 40 of 40 .*\nCause: nothing written"),
        ("rm y.bin", "wrote no y.bin"),
        (
            "echo >> y.bin",
            r"y in y.bin: it has 161 bytes of data, but float32\[10, 4, 1] takes 160",
        ),
        ("echo bad launch; exit 3", "exited with status 3.\nbad launch"),
        ("kill -KILL $$", "ended by signal 9"),
    )
    @harness.sampled(2)
    def test_a_program(self, fault, report):
        self.shrinks(self.program(fault), "--batch=10", report)

    def test_a_program_may_refuse_a_shape_or_overwrite_its_input(self):
        refusal = self.program("echo too many; exit 77", "--trials 8")
        self.expect(0, "PASS: [1-7] ran, and [1-7] were unsupported.\n.*too many", refusal)
        self.expect(0, "PASS: 1 ran", self.program("cp y.bin x.bin", "--batch 10"))
        copy = f"search --program 'cp {{}}/expected.npy {{}}/y.npy' --format npy {ONLY_BATCH}"
        self.expect(0, "PASS: 1 ran", f"{copy} --batch 2")

    @harness.exhaustive
    def test_a_program_that_hangs(self):
        command = self.program("sleep 60", "--batch 10 --timeout 1")
        self.expect(1, "(?s)had not finished after 1 seconds.*--timeout=1", command)

    def test_a_function_that_crashes(self):
        pathlib.Path("crash.py").write_text("import os\ndef conv(x, w): os._exit(9)")
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            words = ["jaxconv", "search", "crash.py:conv", *ONLY_BATCH.split(), "--batch=1"]
            self.assertEqual(main.main(words), 1)
        self.assertIn("FAIL: the process died", printed.getvalue())

    @parameterized.parameters(
        ("search", "there is no kernel"),
        ("search quick", "'quick' does not name a function"),
        ("search missing.py:conv", "cannot be loaded"),
        ("search a.py:conv --program b", "two kernels"),
        ("search --program ./missing", "--program='./missing' cannot be started"),
        ("search --program true quick", r"has \d+ cases; pass --case"),
        (search("right", f"{ONLY_BATCH} --batch 2000000000 --size 999999"), "out of memory"),
        (search("right", "--format npy"), "--format=npy is for a --program"),
        (search("right", "--rank 1 --kernel 3,3"), r"--rank=1, but --kernel=\[3, 3]"),
        (search("right", "--channels 4 --size 1"), "--channels does not apply"),
        (search("right", "--size 99 --batch 9 --products 1"), "--products=1; raise that to 891"),
        (search("right", "--bias true --trials 3"), r"nothing ran.* 3 shapes \(it takes no bias"),
    )
    def test_bad_input(self, command, message):
        self.expect(2, message, command)


if __name__ == "__main__":
    absltest.main()
