"""The example Wan decoder, on a narrow diffusers model with random weights."""

import contextlib
import io
import json
import pathlib
import shutil
import tempfile
from unittest import mock

import harness
import jax
import numpy as np
import safetensors.numpy
from absl.testing import absltest, parameterized

from examples import console, wan_checkpoint, wan_decoder

MODEL = pathlib.Path(__file__).parents[1] / "fixtures" / "wan_vae"
RECORDED = dict(np.load(MODEL / "decoded.npz"))
WEIGHTS = "diffusion_pytorch_model.safetensors"


def live_bytes():
    return sum(array.nbytes for array in jax.live_arrays())


class Terminal(io.StringIO):
    def isatty(self):
        return True


class TestCase(harness.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.source, self.target = self.folder / "latents.npy", self.folder / "frames.npy"
        np.save(self.source, RECORDED["latents"])


class DecoderTest(TestCase):
    def test_matches_diffusers_in_constant_memory(self):
        """Checks results and memory together, because both use the same two compiled programs."""
        shutil.copytree(MODEL, self.folder / "pipeline" / "vae")
        with contextlib.redirect_stderr(Terminal()) as progress:
            wan_decoder.decode_file(str(self.folder / "pipeline"), self.source, self.target)
        self.assertIn("5/5", progress.getvalue())
        self.assertEqual(np.load(self.target).shape, (1, 3, 17, 16, 24))
        np.testing.assert_allclose(np.load(self.target), RECORDED["frames"], rtol=0, atol=1e-4)

        weights, latents = wan_checkpoint.load(MODEL), np.tile(RECORDED["latents"], (10, 1, 1))
        with jax.no_tracing():  # So each later chunk runs one program, with one workspace.
            held = [live_bytes() for _ in wan_decoder.stream(weights, latents)]
        self.assertLen(held, 50)
        self.assertEqual(max(held), max(held[:5]))

    @harness.exhaustive
    def test_gradients_match_diffusers(self):
        def loss(weights, latents):
            return (wan_decoder.decode(weights, latents) ** 2).sum()

        weights, latents = jax.grad(loss, (0, 1))(wan_checkpoint.load(MODEL), RECORDED["latents"])
        self.assertTrue(all(np.isfinite(each).all() and each.any() for each in weights.values()))
        names = [key.removeprefix("gradient of ") for key in RECORDED if "gradient" in key]
        self.assertLen(names, 6)
        for name in names:
            actual, expected = latents, RECORDED[f"gradient of {name}"]
            if name != "latents":
                actual, expected = weights[name], wan_checkpoint.arranged(name, expected)
            np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())

    @harness.exhaustive
    def test_every_layer_lowers_for_cuda_as_a_kernel(self):
        if getattr(jax.devices()[0], "compute_capability", "9.0") != "9.0":
            self.skipTest("lowering for CUDA means this host's GPU, which is not a Hopper")
        weights, latents = wan_checkpoint.load(MODEL, "bfloat16"), RECORDED["latents"][:, :, :1]
        traced = wan_decoder.decode_chunk.trace(weights, {}, latents, "pallas")
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        self.assertIn("mosaic_gpu", text)
        self.assertNotIn("stablehlo.convolution", text)


class BadInputTest(TestCase):
    def setUp(self):
        super().setUp()
        self.model = shutil.copytree(MODEL, self.folder / "vae", copy_function=shutil.copyfile)

    def assert_refused(self, message):
        with self.assertRaisesRegex(ValueError, message):
            wan_decoder.decode_file(str(self.model), self.source, self.target)

    @parameterized.parameters(
        (np.zeros((16, 1, 2, 3), "float32"), r"\(N, C, T, H, W\)"),
        (np.zeros((1, 16, 0, 2, 3), "float32"), r"\[1, 16, 0, 2, 3\]"),
        (np.zeros((1, 16, 1, 2, 3), "int64"), "holds int64"),
        (np.zeros((1, 1, 2, 3, 16), "float32"), r"pass \(N, 16, T, H, W\)"),
        (np.array([{}]), "not a whole .npy array"),
    )
    def test_latents(self, latents, message):
        np.save(self.source, latents)
        self.assert_refused(message)
        self.assertFalse(self.target.exists())

    @parameterized.parameters(
        ({"_class_name": "AutoencoderKL"}, "has _class_name='AutoencoderKL';"),
        ({"_class_name": "AutoencoderKLWan "}, "has _class_name='AutoencoderKLWan ';"),
        ({"_class_name": None}, "has no _class_name"),
        ({"is_residual": True}, "is_residual=True, which only Wan 2.2"),
        ({"num_res_blocks": "2"}, "has num_res_blocks='2'"),
    )
    def test_another_model(self, changes, message):
        config = self.model / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
        self.assert_refused(message)

    @parameterized.parameters(("config.json", "not a JSON object"), (WEIGHTS, "is damaged"))
    def test_a_file_cut_short_or_missing(self, name, message):
        (self.model / name).write_bytes((MODEL / name).read_bytes()[:500])
        self.assert_refused(message)
        (self.model / name).unlink()
        self.assert_refused("pass a VAE's folder")

    @parameterized.parameters(
        "decoder.mid_block.resnets.0.norm2.gamma",
        "post_quant_conv.bias",
        "decoder.up_blocks.3.resnets.2",
        "decoder.up_blocks.1.upsamplers.0.time_conv",
    )
    def test_a_missing_tensor_or_module(self, name):
        tensors = safetensors.numpy.load_file(MODEL / WEIGHTS)
        tensors = {key: each for key, each in tensors.items() if not key.startswith(name)}
        safetensors.numpy.save_file(tensors, self.model / WEIGHTS)
        self.assert_refused(f"lacks the decoder's {name.removeprefix('decoder.')}")

    def test_an_existing_file_is_never_overwritten(self):
        self.target.write_text("keep")
        self.assert_refused("already exists")
        self.assertEqual(self.target.read_text(), "keep")


class CommandLineTest(parameterized.TestCase):
    def arguments(self, line):
        """Returns what `decode_file` is called with."""
        with (
            mock.patch.object(wan_decoder, "decode_file") as decode_file,
            mock.patch.object(console, "quiet_libraries"),
        ):
            wan_decoder.main(line.split())
        return decode_file.call_args.args

    @parameterized.parameters(
        "a b --model=m --dtype=float16 --implementation=xla",
        "--model m a --dtype float16 b --implementation xla",
        "-model=m -dtype float16 -implementation=xla -- a b",
    )
    def test_spellings_of_options(self, line):
        self.assertEqual(self.arguments(line), ("m", "a", "b", "float16", "xla", "fast"))

    @parameterized.parameters(
        *((flag, "winograd") for flag in ("--winograd", "-winograd", "--winograd=True")),
        *((flag, "fast") for flag in ("", "--nowinograd", "-winograd=0", "-winograd -nowinograd")),
    )
    def test_spellings_of_a_switch(self, flag, accumulate):
        expected = (wan_checkpoint.PUBLISHED, "a", "b", "float32", None, accumulate)
        self.assertEqual(self.arguments(f"{flag} a b"), expected)

    @parameterized.parameters(
        ("a", "required: frames"),
        ("a b --winograd=maybe", "not true or false"),
        ("a b --dtype=int8", "invalid choice"),
        ("a b --wino", "there is no flag"),
    )
    def test_usage_errors(self, line, message):
        with contextlib.redirect_stderr(io.StringIO()) as errors, self.assertRaises(SystemExit):
            self.arguments(line)
        self.assertIn(message, errors.getvalue())

    def test_no_progress_bar_without_a_terminal(self):
        with contextlib.redirect_stderr(io.StringIO()) as errors:
            self.assertEqual(list(console.progress(range(3))), [0, 1, 2])
        self.assertEmpty(errors.getvalue())


if __name__ == "__main__":
    absltest.main()
