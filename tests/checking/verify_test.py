"""`jaxconv verify` and `jaxconv generate`, and the files that they read and write."""

import contextlib
import io
import json
import pathlib
import re
import shlex
import tracemalloc

import commands
import harness
import numpy as np
import safetensors
import safetensors.numpy
from absl.testing import absltest, parameterized

from jaxconv import Numerics
from jaxconv.check import dumps
from jaxconv.testing import error_bound, oracle

ROOT = pathlib.Path(__file__).parents[2]
FILES = "--x x.npy --w w.npy --y y.npy"


class Unpickled:
    def __reduce__(self):
        return pathlib.Path("unpickled").touch, ()


class InFolder(commands.InFolder):
    def save(self, dtype="float32"):
        arrays = {"x": harness.normal((2, 9, 4), dtype), "w": harness.normal((3, 4, 5), dtype)}
        arrays["y"] = oracle.conv(**arrays)
        for name, array in arrays.items():
            np.save(name, array)
        return arrays


class GgmlTest(commands.TestCase):
    def test_the_worked_example_prints_what_the_manual_shows(self):
        """The fixtures are from ggml-python 0.0.45, by examples/ggml_conv1d.py."""
        text = (ROOT / "docs/validation.md").read_text("utf-8")
        runs = re.findall(r"^\$ jaxconv (verify --dumps ggml.*)\n([^$`]*)", text, re.M)
        with contextlib.chdir(ROOT / "tests/fixtures"):
            results = [self.run_cli(*shlex.split(command)) for command, _ in runs]
        self.assertEqual(results, [(0, runs[0][1]), (1, runs[1][1])])
        self.assertIn("Cause: batch and channel swapped", results[1][1])


class FormatsTest(InFolder):
    @parameterized.parameters("bfloat16", "float8_e4m3fn", "float8_e5m2")
    def test_types_that_npy_loses(self, dtype):
        arrays = self.save(dtype)
        self.expect(2, "x in x.npy: the file does not say which type.*--dtype", f"verify {FILES}")
        self.expect(0, f"x {dtype}.*\nPASS", f"verify {FILES} --dtype {dtype}")
        np.save("x", arrays["x"].view(f"u{arrays['x'].itemsize}"))
        np.save("w", arrays["w"].astype("float32"))
        self.expect(0, "PASS", f"verify {FILES} --dtype {dtype} --weight_dtype {dtype}")

    def test_fortran_order_and_byte_order(self):
        arrays = self.save()
        np.save("x", np.asfortranarray(arrays["x"]).astype(">f4"))
        np.savez_compressed(
            "all", weight=np.asfortranarray(arrays["w"]), output=arrays["y"].astype(">f4")
        )
        self.expect(0, "100.0% equal|PASS", "verify --dumps all.npz --x x.npy")

    def test_safetensors_from_its_own_package(self):
        arrays = self.save("bfloat16")
        named = {"input": arrays["x"], "conv.weight": arrays["w"], "y": arrays["y"]}
        safetensors.numpy.save_file(named, "a.safetensors", metadata={"made": "here"})
        self.expect(0, "PASS", "verify --dumps a.safetensors --w a.safetensors:name=conv.weight")
        self.expect(
            2, "'conv.weight'.*:name=NAME", "verify --dumps a.safetensors --w a.safetensors"
        )

    def test_raw_with_strides_an_offset_and_big_endian_bytes(self):
        arrays = self.save("float16")
        pitched = np.full((2, 9, 6), np.nan, "float16")
        pitched[..., :4] = arrays["x"]
        pathlib.Path("x.bin").write_bytes(b"head" + pitched.tobytes())
        arrays["w"].astype(">f2").tofile("w.bin")
        np.moveaxis(arrays["y"], -1, 1).tofile("y.bin")
        files = "--x x.bin:offset=4:strides=54,6,1{} --w w.bin:endian=big{} --y y.bin --y_order NCL"
        sizes = "--batch 2 --size 9 --in_channels 4 --out_channels 5 --kernel 3"
        self.expect(0, "PASS", f"verify {files.format('', '')} {sizes} --dtype float16")
        self.expect(
            0, "PASS", f"verify {files.format(':shape=2,9,4:dtype=float16', ':shape=3x4x5')}"
        )

    def test_a_contraction_with_a_sample_and_a_plot(self):
        a, b, c = (harness.normal(shape) for shape in ((30, 7), (40, 7), (30, 40)))
        np.savez("gemm", a=a, b=b, c=c, d=a @ b.T - 2 * c)
        command = "verify --dumps gemm.npz --subscripts 'ik,jk->ij' --samples 100 --plot e.svg"
        self.expect(0, "PASS: all 110 elements sampled from 1,200", f"{command} --beta=-2")
        self.assertIn("ULPs from the exact result", pathlib.Path("e.svg").read_text())
        self.expect(2, "has no c; pass --beta", command)

    @parameterized.parameters(
        ("--x short.npy", r"287 bytes of data, but float32\[2, 9, 4\] takes 288"),
        ("--x long.npy", "289 bytes of data.* takes 288"),
        ("--x x.npy:dtype=bfloat16", "holds float32, not the bits of"),
        ("--x x.npy:strides=1,2,3", "strides= does not apply to a npy file"),
        ("--x x.npy:shpae=1", "nearest valid key is 'shape'"),
        ("--x objects.npy", "never unpickles"),
        ("--x objects.npz", "never unpickles"),
        ("--x model.pt", "pickle"),
        ("--x nothing.npy", "'nothing.npy' is not a file"),
        ("--y y.bin", r"y in y.bin: it has 8 bytes of data, but float32\[2, 7, 5\] takes 280"),
        ("--y y.bin:strides=40,5,1", r"takes 300 to 320; strides count elements"),
        ("--y y.bin:strides=0,0,0", "overlap"),
        ("--padding 1", r"shape is \(2, 7, 5\), but the problem's is \(2, 9, 5\)"),
        ("--y_order ncw", "check --layout or --y_order"),
        ("--layout channels_first", "has 9 channels.*check --layout"),
        ("--out_dtype float16", "float32 values that are not the problem's float16"),
        ("--alpha 2", "--alpha does not apply to a convolution"),
        ("--samples 0", "--samples='0'"),
        ("--plot errors.txt", "name a .png"),
        ("quick", "quick has 10 cases; pass --case"),
        ("quick --case tilde", "such as 'tiled'"),
        ("mb2ic4oc5iw9kw3 --x_order nwc --w_order wio", "needs bias.*--bias=none"),
        ("'MIOpenDriver conv -F 2'", "the problem needs dy"),
        ("MIOpenDriver conv -n 2", "whole problem in quotes"),
    )
    def test_bad_input_exits_2(self, flags, message):
        self.save()
        whole = pathlib.Path("x.npy").read_bytes()
        for name, content in {"short.npy": whole[:-1], "long.npy": whole + b"0"}.items():
            pathlib.Path(name).write_bytes(content)
        for name in ("y.bin", "model.pt"):
            pathlib.Path(name).write_bytes(bytes(8))
        np.save("objects", np.array([Unpickled()]))
        np.savez("objects", x=np.array([Unpickled()]))
        self.expect(2, message, f"verify {FILES} {flags}")
        self.assertFalse(pathlib.Path("unpickled").exists())

    @parameterized.parameters("npy", "npz", "safetensors")
    def test_mangled_files_are_read_or_refused(self, kind):
        rng, array, file = np.random.default_rng(0), harness.normal((2, 3)), io.BytesIO()
        if kind == "safetensors":
            file.write(safetensors.numpy.save({"x": array}))
        else:
            np.save(file, array) if kind == "npy" else np.savez_compressed(file, x=array)
        pieces = [
            b"9" * 12,
            b"-",
            b"\xff" * 4,
            b"[" * 999,
            b"0",
            b"O",
            b"'",
            b"\0",
            b",",
            b"1e9",
            b"",
        ]
        path, outcomes = pathlib.Path(f"x.{kind}"), set()
        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        for _ in range(600):
            content = bytearray(file.getvalue())
            at, piece = rng.integers(len(content)), pieces[rng.integers(len(pieces))]
            content[at : at + rng.choice([0, 1, len(piece), 999])] = piece
            path.write_bytes(content)
            try:
                outcomes.add(dumps.Dump(path, "x").read().nbytes <= len(content))
            except ValueError as error:
                outcomes.add("refused")
                self.assertRegex(str(error), "save |:name=|pass one of")
        self.assertEqual(outcomes, {True, "refused"})
        self.assertLess(tracemalloc.get_traced_memory()[1], 2**23)

    @harness.exhaustive
    def test_mangled_flags_give_a_verdict_or_an_error(self):
        self.save()
        keys = "stride padding groups size dtype layout w_order numerics operands activation seed"
        keys = [f"--{key}=" for key in (*keys.split(), "subscripts", "samples", "bias", "dumps")]
        keys += [f"--x=x.npy:{key}=" for key in ("shape", "dtype", "name", "offset")]
        values = ["", "0", "-1", "1", "nan", "1,", "[[", "{a=1}", "9" * 30, "é\n", "true", "none"]
        statuses = {
            self.run_cli("verify", *FILES.split(), key + value)[0]
            for key in keys
            for value in values
        }
        self.assertEqual(statuses, {0, 2})


class GenerateTest(InFolder):
    LINE = "'MIOpenDriver convbfp16 -n 2 -c 3 -H 4 -W 5 -k 4 -p 1 -b 1 -I NHWC -f NHWC -O NHWC'"

    @parameterized.parameters(("raw", "bin"), ("npy", "npy"), ("safetensors", "safetensors"))
    def test_what_it_writes_verifies(self, kind, suffix):
        self.expect(0, "made: convbfp16", f"generate {self.LINE} --out made --format {kind}")
        self.expect(0, "100.0% equal", f"verify made --y made/expected.{suffix}")
        self.expect(2, "already has files", f"generate {self.LINE} --out made")
        if kind == "safetensors":
            ((_, x),) = safetensors.deserialize(pathlib.Path("made/x.safetensors").read_bytes())
            self.assertEqual((x["dtype"], x["shape"]), ("BF16", [2, 4, 5, 3]))

    def test_the_manifest_is_enough_to_read_the_raw_files(self):
        self.expect(0, "made", f"generate {self.LINE} --out made --pattern cancelling")
        entries = json.loads(pathlib.Path("made/manifest.json").read_text())["arrays"]
        x, w, bias, expected, bound = (
            np.fromfile(f"made/{each['file']}", each["dtype"]).reshape(each["shape"])
            for each in entries.values()
        )
        self.assertEqual((entries["x"]["order"], entries["w"]["order"]), ("nhwc", "ohwi"))
        arguments, exact = (x, np.moveaxis(w, 0, -1), bias), Numerics(accumulate="exact")
        self.assert_bitwise(expected, oracle.conv(*arguments, padding=[1, 0], numerics=exact))
        np.testing.assert_allclose(bound, error_bound(*arguments, padding=[1, 0]), rtol=1e-6)

    def test_each_case_gets_a_folder(self):
        text = "[[contraction]]\nsubscripts = 'k,k'\na_shape = [3]\nb_shape = [3]\nbeta = 2\n"
        config = self.write(text + "grid.dtype = ['int8', 'complex64', 'float64']")
        self.expect(0, "made/3: .*float64", f"generate {config} --out made")
        for number in "123":
            command = f"verify made/{number} --y made/{number}/expected.bin --plot p.png"
            self.expect(0, "PASS", command)

    def test_a_problem_too_large_is_refused_before_anything_is_made(self):
        self.expect(2, "too many for", "generate mb9999999ic999oc9ih999kh1 --out made")
        self.assertFalse(pathlib.Path("made").exists())


if __name__ == "__main__":
    absltest.main()
