"""The CPU kernels' native code: its memory accesses, its threads, and its calls to XLA."""

import concurrent.futures
import ctypes
import dataclasses
import os
import pathlib
import re
import shutil
import signal
import subprocess
import sys
import tempfile

import harness
import jax
import native
import numpy as np
from absl.testing import absltest, parameterized

import jaxconv
from jaxconv.cpu import conv, ffi, runtime
from jaxconv.cpu.codegen import compiler, host
from jaxconv.cpu.codegen.host import Host
from jaxconv.cpu.layer import Layer

TESTS = pathlib.Path(__file__).parents[1]
LAYER = harness.case(size=[30, 40], in_channels=24, out_channels=40, padding=1, bias=True)


def python(*arguments, **variables):
    environment = os.environ | {"PYTHONPATH": str(TESTS.parent)} | variables
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)


def run_layer():
    arrays = LAYER.make_arrays("dyadic")
    return np.asarray(LAYER.function("cpu")(arrays)), LAYER.function("reference")(arrays)


@harness.needs_cpu_kernels
class MemoryTest(harness.TestCase):
    @parameterized.parameters(*range(0, 64, 8))
    @harness.exhaustive
    def test_random_layers_against_guard_pages(self, first):
        done = python(TESTS / "native.py", first, first + 8)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)

    def test_a_buffer_that_is_too_short_would_be_seen(self):
        done = python(TESTS / "native.py", 0, 1, 4)
        self.assertIn(-done.returncode, (signal.SIGSEGV, signal.SIGBUS), done.stderr)

    @harness.exhaustive
    def test_an_output_past_two_to_the_31(self):
        @jax.jit
        def corners(x):
            w = np.arange(1, 66, dtype="float16").reshape(65, 1, 1)
            return jaxconv.conv(x, w, layout="channels_first", implementation="cpu")[0, ::64, -2:]

        x = np.ones((1, 1, 2**25), "float16")
        x[..., -1] = 3
        self.assert_values(corners(x), [[1, 3], [65, 195]])


@harness.needs_cpu_kernels
class ThreadsTest(harness.TestCase):
    def setUp(self):
        super().setUp()
        self.many_cores = dataclasses.replace(host.detect(), cores=8)

    def test_a_busy_pool_leaves_the_work_to_the_caller(self):
        pools = []

        def make_pool():
            pools.append(native.Pool(8, is_busy=True))
            return pools[-1]

        with host.forced_host(self.many_cores), native.outside_xla(make_pool):
            self.assert_values(*run_layer())
        self.assertNotEmpty(pools[0].helpers)

    def test_calls_from_several_threads_at_once(self):
        arrays = LAYER.make_arrays("normal")

        def run(device):
            with host.forced_host(self.many_cores), jax.default_device(device):
                function = jax.jit(LAYER.function("cpu"))
                return [np.asarray(function(arrays)) for _ in range(20)]

        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            results = [y for each in pool.map(run, jax.devices("cpu")) for y in each]
        for each in results:
            self.assert_bitwise(each, LAYER.function("cpu")(arrays))

    @absltest.skipUnless(hasattr(os, "sched_setaffinity"), "needs Linux")
    def test_one_core(self):
        script = """if True:
            import dataclasses, os
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
            import numpy as np, jaxconv
            from jaxconv.cpu.codegen import host
            assert host.detect().cores == 1
            x, w = np.ones((1, 9000, 32), "float32"), np.ones((3, 32, 32), "float32")
            with host.forced_host(dataclasses.replace(host.detect(), cores=8)):
                assert (jaxconv.conv(x, w, implementation="cpu") == 96).all()
        """
        done = python("-c", script)
        self.assertEqual(done.returncode, 0, done.stderr)


@harness.needs_cpu_kernels
class InterfaceTest(harness.TestCase):
    def compiles(self, structs):
        if not shutil.which("cc") and not os.environ.get("CI"):
            self.skipTest("needs a C compiler")
        claims = [f"XLA_FFI_Extension_Metadata == {ffi.METADATA_EXTENSION}"]
        for name, struct in structs.items():
            if name.endswith("_Args") or name == "Api_Version":  # These are written whole.
                claims.append(f"sizeof(XLA_FFI_{name}) == {ctypes.sizeof(struct)}")
            for field, _ in struct._fields_:
                place = getattr(struct, field)
                claims.append(f"offsetof(XLA_FFI_{name}, {field}) == {place.offset}")
                claims.append(f"sizeof(((XLA_FFI_{name}*)0)->{field}) == {place.size}")
        lines = [f'#include "{ffi.header()}"', *(f'static_assert({c}, "{c}");' for c in claims)]
        command = ["cc", "-fsyntax-only", "-x", "c++", "-"]
        return subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)

    def test_the_structs_are_those_of_jaxlib_s_header(self):
        self.assertIn(ffi.version(), ffi.KNOWN_VERSIONS)
        done = self.compiles(ffi.STRUCTS)
        self.assertEqual(done.returncode, 0, done.stderr)

    def test_a_moved_field_would_be_seen(self):
        fields = [each for each in ffi.Buffer._fields_ if each[0] != "dtype"]
        moved = type("Moved", (ctypes.Structure,), {"_fields_": fields})
        self.assertIn("offsetof(XLA_FFI_Buffer, data)", self.compiles({"Buffer": moved}).stderr)

    @parameterized.parameters((1, "cpu"), (2, "xla"))
    @harness.sampled(2)
    def test_a_new_process_can_use_the_persistent_cache(self, devices, expected):
        script = f"""if True:
            import jax, numpy as np, jaxconv
            from jaxconv.cpu import runtime
            events = []
            jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
            mesh = jax.sharding.Mesh(jax.devices()[:{devices}], ["data"])
            x = jax.device_put(np.ones((2, 9, 4), "f"), jax.NamedSharding(mesh, jax.P("data")))
            y = jax.jit(jaxconv.conv)(x, np.ones((3, 4, 4), "f"))
            assert (np.asarray(y) == 12).all()
            print("cpu" if runtime.handlers else "xla", sum("cache_hits" in e for e in events))
        """
        with tempfile.TemporaryDirectory() as folder:
            variables = {
                "JAX_COMPILATION_CACHE_DIR": folder,
                "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
                "JAX_RAISE_PERSISTENT_CACHE_ERRORS": "1",
                "JAX_NUM_CPU_DEVICES": "2",
                # The address of the partitioner's callback would differ in every process.
                "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": "1",
            }
            for hits in (0, 1):
                done = python("-c", script, **variables)
                self.assertEqual(done.stdout.split(), [expected, str(hits)], done.stderr)


@harness.needs_cpu_kernels
class CrossCompileTest(harness.TestCase):
    @parameterized.parameters(
        (Host("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", 4, 32), r"fmla\sv", "float32"),
        (Host("arm64-apple-darwin", "apple-m1", "+neon", 4, 32), r"fmla", "float16"),
        (Host("x86_64-unknown-linux-gnu", "haswell", "", 8, 16), r"vfmadd.*ymm", "float32"),
        (Host("x86_64-unknown-linux-gnu", "skylake-avx512", "", 16, 32), r"vfmadd.*zmm", "float32"),
        (
            Host("x86_64-unknown-linux-gnu", "sapphirerapids", "", 16, 32, True),
            "vdpbf16",
            "bfloat16",
        ),
    )
    def test_the_inner_loop_keeps_its_tile_in_registers(self, machine, product, dtype):
        problem = dataclasses.replace(LAYER, out_channels=96, dtype=dtype, activation="gelu")
        self.assertIn("sched_yield", compiler.assembly(runtime.source(), machine))
        spec = problem.spec()
        for_weights, _ = conv.weight_gradient_layer(spec.without_epilogue(), dtype, dtype)
        for kernel in (
            conv.forward_kernel(Layer.of(spec), machine),
            conv.weight_gradient_kernel(for_weights, machine),
        ):
            blocks = re.split(r"\n\S+:", compiler.assembly(kernel.source(), machine))
            loop = max(blocks, key=lambda block: len(re.findall(product, block)))
            self.assertGreaterEqual(len(re.findall(product, loop)), 40)
            self.assertNotRegex(loop, r"mm\d+, \S*\(%rsp\)|\sst[rp]\sq.*\[sp")


if __name__ == "__main__":
    absltest.main()
