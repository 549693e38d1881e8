"""Tests each assumption that only a GPU can confirm. On a CPU they run in the interpreter."""

import harness
from absl.testing import absltest

from jaxconv.pallas import choice
from jaxconv.pallas.tiling import TileConfig

LAYER = {
    "size": [8, 16],
    "in_channels": 32,
    "out_channels": 32,
    "kernel": [3, 2],
    "padding": "same",
}
LAYER |= {"dtype": "bfloat16", "patterns": ["dyadic"], "residual": True}


class AssumptionsTest(harness.TestCase):
    def check_forward(self, aliased, cluster):
        with choice.forced_config(TileConfig(8, 8, 32, True, aliased, cluster)):
            self.check(harness.case(**LAYER), "pallas")

    def test_the_plain_kernel_runs(self):
        self.check_forward(aliased=False, cluster=1)

    def test_aliasing(self):
        self.check_forward(aliased=True, cluster=1)

    def test_clusters(self):
        self.check_forward(aliased=False, cluster=2)

    def test_weight_gradient_aliasing(self):
        self.check(harness.case(**LAYER | {"in_channels": 64, "checks": ["gradients"]}), "pallas")


if __name__ == "__main__":
    absltest.main()
