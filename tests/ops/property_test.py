"""Seeded random problems against the oracle, forward and backward."""

import dataclasses
from unittest import mock

import harness
from absl.testing import absltest, parameterized
from random_cases import random_case, random_causal_case, random_norm_case, random_transposed_case

from jaxconv.xla import lowerings, strategies, weight_lowerings
from jaxconv.xla.hardware import Arithmetic
from jaxconv.xla.method import Method


@harness.sampled(10)
class PropertyTest(harness.TestCase):
    @parameterized.parameters(*range(39))
    def test_pure_jax(self, seed):
        self.check(random_case(seed), harness.PURE_JAX[seed % 3])

    @parameterized.parameters(*range(100, 112))
    def test_tiled(self, seed):
        problem, implementation = random_case(seed), harness.PURE_JAX[seed % 3]
        self.check(harness.tiled(problem, implementation, share=1 / (2 + seed % 4)), implementation)

    @parameterized.parameters(*range(500, 518))
    def test_lowerings_that_only_large_problems_choose(self, seed):
        problem = dataclasses.replace(random_case(seed), residual=False)
        rank, kind = len(problem.size), seed % 3
        if kind == 0:
            pair = lowerings.PLANES, weight_lowerings.CONV
        elif kind == 1:
            problem = dataclasses.replace(problem, groups=3, in_channels=3, out_channels=3)
            pair = lowerings.DEPTHWISE, weight_lowerings.DEPTHWISE
        else:
            split = seed % rank
            stride = problem.stride[:split] + [1] * (rank - split)
            problem = dataclasses.replace(problem, groups=1, stride=stride)
            pair = lowerings.matmul(split), weight_lowerings.matmul(split)
        for chooser, lowering in zip(("_cpu_forward", "_cpu_weight_gradient"), pair, strict=True):

            def choose(spec, lowering=lowering):
                dtype = spec.numerics.accumulator
                tile_positions = max(spec.geometry.positions // (1 + seed % 2), 1)
                return Method(lowering, Arithmetic(dtype, dtype), tile_positions)

            self.enter_context(mock.patch.object(strategies, chooser, choose))
        self.check(problem, "xla")

    @parameterized.parameters(*range(200, 210))
    def test_kernel(self, seed):
        checks = ["forward", "gradients"] if seed % 4 == 0 else ["forward"]
        self.check(dataclasses.replace(random_case(seed, for_kernel=True), checks=checks), "pallas")

    @parameterized.product(
        make=[random_transposed_case, random_causal_case], seed=[*range(600, 608)]
    )
    def test_transposed_and_causal(self, make, seed):
        accumulate = {0: "exact", 4: "sequential"}.get(seed % 8, "fast")
        self.check(make(seed, accumulate), harness.PURE_JAX[seed % 3])

    @parameterized.product(make=[random_transposed_case, random_causal_case], seed=[700, 701, 702])
    def test_transposed_and_causal_in_the_kernel(self, make, seed):
        problem = make(seed, for_kernel=True)
        checks = [check for check in problem.checks if check != "gradients"]
        self.check(dataclasses.replace(problem, checks=checks), "pallas")

    @parameterized.parameters(*range(800, 812))
    def test_rms_norm(self, seed):
        self.check(random_norm_case(seed), ("xla", "reference")[seed % 4 == 0])

    @parameterized.parameters(*range(300, 310))
    def test_im2col(self, seed):
        self.check(dataclasses.replace(random_case(seed), checks=["im2col"]), "im2col")

    @parameterized.parameters(*range(400, 409))
    def test_compiled_memory_is_within_the_limit(self, seed):
        problem, implementation = random_case(seed), harness.PURE_JAX[seed % 3]
        problem = dataclasses.replace(problem, size=[size + 20 for size in problem.size])
        for share in (0, 0.1, 1):
            limited = harness.tiled(problem, implementation, share)
            self.assertLessEqual(
                harness.temporary_bytes(limited, implementation), limited.workspace_limit
            )


if __name__ == "__main__":
    absltest.main()
