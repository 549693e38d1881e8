"""Quantised calls compiled for CPUs and GPUs that need not be here."""

import dataclasses
import re

import harness
import jax
from absl.testing import absltest, parameterized

import jaxconv
from jaxconv.cpu import conv
from jaxconv.cpu.codegen import compiler
from jaxconv.cpu.codegen.host import Host
from jaxconv.cpu.layer import Layer, Scaling
from jaxconv.testing import hopper

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"


@harness.needs_cpu_kernels
class InstructionsTest(harness.TestCase):
    @parameterized.parameters(
        (Host(X86, "cascadelake", "", 16, 32, has_vnni=True), r"vpdpbusd\s.*zmm"),
        (Host(X86, "alderlake", "", 8, 16, has_vnni=True), r"\{vex\}\s+vpdpbusd\s.*ymm"),
        (Host(X86, "skylake-avx512", "", 16, 32), r"vpmaddwd\s.*zmm"),
        (Host(X86, "haswell", "", 8, 16), r"vpmaddwd\s.*ymm"),
        (Host(ARM, "neoverse-n1", "+neon", 4, 32), r"sm(ull|lal)2?\s"),
    )
    @harness.sampled(3)
    def test_the_inner_loop_has_no_instruction_that_saturates(self, machine, product):
        types = {"dtype": "uint8", "weight_dtype": "int8"}
        spec = harness.case(size=[28, 28], in_channels=64, out_channels=96, **types).spec()
        layer = dataclasses.replace(Layer.of(spec), scaling=Scaling(("x_zero_point",)))
        assembly = compiler.assembly(conv.forward_kernel(layer, machine).source(), machine)
        loop = max(re.split(r"\n\S+:", assembly), key=lambda b: len(re.findall(product, b)))
        self.assertGreaterEqual(len(re.findall(product, loop)), 12)
        self.assertNotRegex(loop, r"vpmaddubsw|vpdp\w+ds\s|vpadds|sqdm|sqadd")
        if not machine.is_arm:
            self.assertNotRegex(loop, r"mm\d+, \S*\(%rsp\)", "The tile does not fit in registers.")


class CompileTest(harness.TestCase):
    @parameterized.parameters(
        (jaxconv.Numerics.preset("int8"), "uint8"),
        (jaxconv.Numerics.preset("fp8"), "fp8"),
        (jaxconv.Numerics("nvfp4", cotangents="mxfp6"), "mxfp4"),
        (jaxconv.Numerics("int4", cotangents="int8"), "uint4"),
    )
    @harness.exhaustive
    def test_both_passes_compile_for_an_h100(self, numerics, requantize):
        def loss(x, w):
            y = jaxconv.conv(x, w, padding=1, numerics=numerics, requantize=requantize)
            return jaxconv.contract("nhwc,oc->o", y, w[0, 0], numerics=numerics).sum()

        harness.require_compiler(self)
        shapes = (jax.ShapeDtypeStruct(s, "float32") for s in ((2, 8, 8, 32), (3, 3, 32, 32)))
        program = hopper.lower_for("h100", jax.value_and_grad(loss, (0, 1)), *shapes).compile()
        self.assertIn("cudnn$convBackwardFilter", program.as_text())


if __name__ == "__main__":
    absltest.main()
