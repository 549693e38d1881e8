"""Two `jax.distributed` processes on this host, which share one mesh."""

import os
import socket
import subprocess
import sys

import harness
import jax
import meshes
from absl.testing import absltest, parameterized
from jax.experimental import multihost_utils

from jaxconv.spec.geometry import PADDING_MODES

PROCESSES = 2


def work(address, index, mode):
    """Runs one process. The second axis's halos and the weights' gradient cross between them."""
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(
        address, PROCESSES, int(index), coordinator_bind_address=address, initialization_timeout=120
    )
    for padding_mode in PADDING_MODES:
        is_exact = padding_mode == "circular"  # It takes seconds to compile, so only once.
        problem = harness.case(
            size=[4, 8],
            padding=1,
            padding_mode=padding_mode,
            bias=True,
            numerics={"accumulate": "exact" if is_exact else "fast"},
            patterns=["normal" if is_exact and mode != "shard_map" else "dyadic"],
            checks=["forward", "gradients"],
        )
        sharded = meshes.Sharded(
            problem, meshes.conv_specs(problem, [None, "b", "a"]), mode, (2, 2)
        )
        sharded.check(lambda y: multihost_utils.process_allgather(y, tiled=True)).raise_if_failed()
        kinds = sorted({kind for kind, _ in meshes.collectives(sharded.compiled.as_text())})
        print("checked", padding_mode, jax.process_count(), *kinds, flush=True)


class DistributedTest(parameterized.TestCase):
    @parameterized.parameters(*meshes.MODES)
    @harness.exhaustive
    def test_every_padding_mode(self, mode):
        with socket.create_server(("127.0.0.1", 0)) as unused:
            address = f"127.0.0.1:{unused.getsockname()[1]}"
        environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        script = "import sys, distributed_test; distributed_test.work(*sys.argv[1:])"
        workers = []
        for index in range(PROCESSES):
            command = [sys.executable, "-c", script, address, str(index), mode]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            workers.append(self.enter_context(subprocess.Popen(command, env=environment, **pipes)))
            self.addCleanup(workers[-1].kill)
        for worker in workers:
            output, _ = worker.communicate(timeout=300)
            self.assertEqual(worker.returncode, 0, output)
            for padding_mode in PADDING_MODES:
                self.assertIn(f"checked {padding_mode} 2 all-reduce collective-permute\n", output)


if __name__ == "__main__":
    absltest.main()
