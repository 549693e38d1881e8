"""Replays a recorded run of differential.py, so it needs no PyTorch."""

import contextlib
import io
import json
import pathlib
import shutil
import tempfile
from unittest import mock

import differential
import harness
import jax
import numpy as np
from absl.testing import absltest, parameterized

import jaxconv

FIXTURE = differential.TORCH_SIDE.with_suffix(".npz")
_, RECORDED = differential.load(FIXTURE)


def first(**fields):
    return next(pair for pair in RECORDED if fields.items() <= pair[0].items())


def through_float32(conv):
    return lambda x, *rest, **options: conv(jaxconv.round_to(x, "float32"), *rest, **options)


def rounded_twice(conv):
    def faulty(x, *rest, **options):
        return conv(x, *rest, **options | {"numerics": jaxconv.Numerics(round_sum=x.dtype)})

    return faulty


def without_gradient_of_w(conv):
    return lambda x, w, **options: conv(x, jax.lax.stop_gradient(w), **options)


def truncating(round_to):
    return lambda *arguments, **options: round_to(*arguments, **options, rounding="toward_zero")


class DifferentialTest(harness.TestCase):
    @parameterized.parameters(*range(len(RECORDED)))
    @harness.sampled(4)
    def test_recorded_case(self, index):
        case, expected = RECORDED[index]
        for backend in harness.backends("xla"):
            with backend:
                found = differential.errors(case, expected)
            self.assertLessEqual(max(found.values()), differential.TOLERANCE, (found, case))

    def test_the_recording_is_small_and_varied(self):
        self.assertLess(FIXTURE.stat().st_size, 150_000)
        cases = [case for case, _ in RECORDED]
        for field, values in {
            "op": differential.OPS,
            "method": differential.METHODS,
            "layout": ("channels_first", "channels_last"),
            "dtype": ("float64", "float32", *differential.HALF),
        }.items():
            self.assertContainsSubset(values, [case.get(field) for case in cases])
        modes = {mode for case in cases for mode in case.get("modes", ())}
        self.assertEqual(modes, set(differential.MODES))
        names = {name for _, expected in RECORDED for name in expected}
        self.assertEqual(names, {"y", "dx", "dw", "dbias", "dresidual", "dgamma"})

    @parameterized.parameters(
        (through_float32, {"op": "conv", "dtype": "float64"}, "y"),
        (rounded_twice, {"op": "conv", "dtype": "bfloat16"}, "y"),
        (without_gradient_of_w, {"op": "conv", "dtype": "bfloat16"}, "dw"),
    )
    def test_a_planted_fault_fails(self, plant, fields, name):
        case, expected = first(**fields)
        with mock.patch.object(jaxconv, case["op"], plant(getattr(jaxconv, case["op"]))):
            self.assertGreater(differential.errors(case, expected)[name], differential.TOLERANCE)

    def test_a_nan_or_a_wrong_shape_or_dtype_fails(self):
        case, expected = first(op="conv", dtype="float64")
        y = expected["y"]
        self.assertEqual(differential.error(case, "y", y, y), 0)
        for wrong in (np.where(y == y.max(), np.nan, y), y[None], y.astype(np.float32)):
            self.assertEqual(differential.error(case, "y", wrong, y), np.inf)

    def test_the_command_fails_on_a_mismatch_and_describes_it(self):
        case, expected = first(op="round_to")
        reply = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "reply.npz")
        arrays = {f"{case['number']}/y": expected["y"]}
        np.savez(reply, cases=json.dumps([case]), version="recorded", **arrays)
        self.enter_context(
            mock.patch.object(differential, "ask_torch", lambda _, __, to: shutil.copy(reply, to))
        )
        printed = self.enter_context(contextlib.redirect_stdout(io.StringIO()))
        self.assertEqual(differential.main(["--torch_python=unused"]), 0)
        with mock.patch.object(jaxconv, "round_to", truncating(jaxconv.round_to)):
            self.assertEqual(differential.main(["--torch_python=unused", "--seed=7"]), 1)
        self.assertIn(json.dumps(case), printed.getvalue())
        self.assertIn(f"--seed=7 --first={case['number']} --cases=1", printed.getvalue())


if __name__ == "__main__":
    absltest.main()
