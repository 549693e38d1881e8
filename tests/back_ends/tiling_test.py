"""The forward kernel's tile configs, and the cost model that chooses one."""

import dataclasses
import itertools
import math
import os
from unittest import mock

import harness
import jax
import numpy as np
from absl.testing import absltest, parameterized

import jaxconv
from jaxconv.pallas import choice, conv, fragments, hopper
from jaxconv.pallas.tiling import TileConfig
from jaxconv.spec.target import Target
from jaxconv.sweep import config
from jaxconv.sweep.tune import candidates
from jaxconv.testing import interpret_pallas
from jaxconv.xla import input_gradient

H100 = Target("cuda")
DOMINANT = [
    case
    for case in (*config.load("wan_full"), *config.load("wan_fused"))
    if (case.flop_share or 0) > 10
]


def default_config(case):
    return conv.candidates(candidates.spec_of(case), H100)[0].config


def wan_defaults():
    """Each distinct tiling of the forward passes and the input gradients."""
    specs = [candidates.spec_of(c) for c in config.load("wan_fused") if c.flop_share]
    for case in config.load("wan_full"):
        backward = case.spec().without_epilogue()
        specs += [case.spec(), *input_gradient.phase_specs(backward, "bfloat16")]
    tilings = (conv.candidates(spec, H100)[0] for spec in specs)
    named = {f"{t.config} by {t.in_channels}{' norm' if t.spec.norm else ''}": t for t in tilings}
    return list(named.items())


class EveryConfigTest(harness.TestCase):
    """Interpreted on a CPU, and also run on a Hopper GPU if there is one."""

    def outputs(self, case, configs):
        arrays = case.make_arrays("normal")
        for backend in range(len(harness.backends("pallas"))):
            results = []
            for each in configs:
                with harness.backends("pallas")[backend], choice.forced_config(each):
                    results.append(np.asarray(case.function("pallas")(arrays)))
            yield results

    @parameterized.parameters({}, {"norm": True, "residual": True})
    @harness.sampled(2)
    def test_no_config_changes_a_bit(self, **epilogue):
        case = harness.case(
            size=[10, 32], in_channels=40, out_channels=64, kernel=[2, 1], dtype="bfloat16",
            numerics={"out_dtype": "float32"}, patterns=["normal"], **epilogue,
        )  # fmt: skip
        configs = [
            TileConfig(8, 8, 64, True, True, 1),
            TileConfig(16, 16, 64, False, True, 2),
            TileConfig(1, 128, 64 if epilogue else 32, False, False, 1),
        ]
        configs = [each for each in configs if choice.may_alias() or not each.aliased]
        for first, *others in self.outputs(case, configs):
            for other in others:
                self.assert_bitwise(other, first)
        with choice.forced_config(configs[0]):
            self.check(case, "pallas")

    @parameterized.named_parameters(wan_defaults())
    @harness.sampled(12)
    def test_each_wan_default_on_a_small_frame(self, tiling):
        spec, tiles = tiling.spec, tiling.config
        small = harness.case(
            size=[tiles.rows - (tiles.rows > 1), 2 * tiles.columns - 3], padding="same",
            in_channels=tiling.in_channels, out_channels=tiles.out_channels, dtype="bfloat16",
            kernel=[tiling.shared_taps, 2], bias=True, patterns=["dyadic"],
            residual=bool(spec.residual_dtype), norm=bool(spec.norm),
        )  # fmt: skip
        with choice.forced_config(tiles):
            self.check(small, "pallas")

    @parameterized.parameters(
        ("float8_e4m3fn", "float8_e5m2", {}),
        ("bfloat16", "float8_e4m3fnuz", {}),
        ("float32", "float32", {"operands": "float8_e4m3fn"}),
    )
    def test_fp8_operands(self, dtype, weight_dtype, numerics):
        numerics |= {"out_dtype": "float32"}
        case = harness.case(size=[20], dtype=dtype, weight_dtype=weight_dtype, numerics=numerics)
        self.check(case, "pallas")
        passes = harness.plan(case, "pallas", platform="cuda").extra_passes
        self.assertRegex(" ".join(passes), "w: .*convert to b?float16")


class CostTest(harness.TestCase):
    @parameterized.named_parameters((f"{case.OP} {case.name}", case) for case in DOMINANT)
    def test_the_dominant_layers_reuse_what_they_fetch(self, case):
        explanation = case.explain("pallas", platform="cuda")
        self.assertGreaterEqual(explanation.plan.cost.flops_per_byte, 120)
        self.assertLess(explanation.plan.cost.wasted, 0.1)
        self.assertIn(f"model, not a measurement: {default_config(case)}", str(explanation))

    @parameterized.named_parameters((f"{case.OP} {case.name}", case) for case in DOMINANT)
    @harness.exhaustive
    def test_the_counts_are_those_of_the_copies_and_wgmmas_issued(self, case):
        """One cluster's tiles of the real layer. Pallas would refuse a copy of another size."""
        tiles, issued = default_config(case), {"bytes": [], "flops": []}
        frames = 1 if case.OP == "causal_conv" else case.kernel[0]
        small = dataclasses.replace(case, size=[frames, tiles.rows, tiles.cluster * tiles.columns])
        copy_in = fragments.copy_in

        def note(name, amount):
            jax.experimental.io_callback(lambda: issued[name].append(amount), None)

        def counted_copy(source, buffer, barrier, cluster=1):
            note("bytes", math.prod(source.shape) * source.dtype.itemsize / cluster)
            copy_in(source, buffer, barrier, cluster)

        def counted_product(total, left, right, _):
            note("flops", 2 * math.prod(left.shape) * right.shape[1])

        with (
            jax.default_device(harness.devices()[0]),
            mock.patch.multiple(fragments, copy_in=counted_copy, multiply=counted_product),
            choice.forced_config(tiles),
            interpret_pallas(),
        ):
            small.function("pallas")(small.make_arrays("ones")).block_until_ready()
        whole = harness.plan(case, "pallas", platform="cuda").cost
        scale = case.flops / small.flops
        self.assertEqual(sum(issued["bytes"]) * scale, whole.fetched_bytes)
        self.assertEqual(sum(issued["flops"]) * scale, whole.issued_flops)

    def test_every_config_respects_the_copy_engine_and_keeps_the_order(self):
        """The limits that neither the interpreter nor the compiler checks."""
        for stride, channels, width, dtype, norm in itertools.product(
            (1, 2, 3, 4, 5, 8, 9), (8, 64, 384), (3, 1029), ("float16", "float32"), (False, True)
        ):
            spec = harness.case(
                size=[5, width], stride=[1 + width % 2, stride], in_channels=channels,
                out_channels=channels, dtype=dtype, numerics={"operands": "float16"},
                residual=True, norm=norm,
            ).spec()  # fmt: skip
            every = conv.candidates(spec, H100)
            self.assertEqual({t.in_channels for t in every}, {16 if channels <= 16 else 32})
            for tiling in every:
                copied = math.prod(tiling.copy_shape) * np.dtype(dtype).itemsize
                self.assertEqual(copied % hopper.TMA_TARGET_BYTES, 0)
                self.assertLessEqual(max(tiling.copy_shape), hopper.TMA_LONGEST_BOX)
                self.assertLessEqual(tiling.shared_bytes, hopper.SHARED_MEMORY_BYTES)

    def test_aliasing_can_be_turned_off(self):
        with mock.patch.dict(os.environ, JAXCONV_NO_ALIASING="1"):
            self.assertEqual({default_config(case).aliased for case in DOMINANT}, {False})

    def test_a_forced_config_that_does_not_fit_is_an_error(self):
        x, w = (jax.ShapeDtypeStruct(shape, "float16") for shape in ((1, 9, 8), (3, 8, 8)))
        with (
            choice.forced_config(TileConfig(8, 8, 32, True, True, 2)),
            self.assertRaisesRegex(ValueError, "8x8x32 turns aliased paired cannot run"),
        ):
            jaxconv.explain(x, w, stride=2, implementation="pallas", platform="cuda")


if __name__ == "__main__":
    absltest.main()
