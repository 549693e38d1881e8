"""Checks the emulated tensor cores against results that were recorded on real GPUs.

python -m benchmarks.recorded_tensor_cores FOLDER

docs/tensor_cores.md says where the recordings come from, and what the folder holds. The exit status
is 1 if a row differs, or if a changed unit would have matched all of a file's rows too.
"""

import dataclasses
import functools
import pathlib
import sys
from unittest import mock

import jax
import numpy as np

import jaxconv
from jaxconv.numerics import tensor_core
from jaxconv.spec.accumulate import tensor_cores
from jaxconv.testing import oracle

DTYPES = {"f16": "float16", "bf16": "bfloat16", "tf32": "float32"}
DTYPES |= {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}


@dataclasses.dataclass(frozen=True)
class Recording:
    """Rows of d = c + sum(a * b), for one type of accumulator."""

    gpu: str
    a: np.ndarray
    b: np.ndarray
    c: np.ndarray
    d: np.ndarray

    @property
    def unit(self):
        return tensor_cores.unit_for(self.gpu, [self.a.dtype.name] * 2, self.c.dtype.name)

    def misses(self, compute):
        found = np.asarray(compute(self.a, self.b, self.c, self.gpu)).astype(self.d.dtype)
        bits = f"uint{8 * found.itemsize}"
        return int((found.view(bits) != self.d.view(bits)).sum())


def load(path):
    """Returns a file's recordings of native instructions."""
    gpu, format = path.stem.split("_")
    with np.load(path) as file:
        a, b = (file[name].view(DTYPES[format]) for name in "ab")
        # From Hopper on, mma.sync widens fp8 and runs on the float16 unit.
        is_widened = a.itemsize == 1 and gpu != "ada"
        return [
            Recording(gpu, a, b, file[f"c{suffix}"].view(dtype), file[f"d{suffix}"].view(dtype))
            for suffix, dtype in (("", "float32"), ("_f16", "float16"))
            if f"d{suffix}" in file
            and not (is_widened and file[f"instruction{suffix}"] == "mma.sync")
        ]


@functools.partial(jax.jit, static_argnums=(3, 4))
def _add_blocks(a, b, c, format, unit):
    for first in range(0, len(a), unit.block):
        left, right = (tensor_core.operand(v[first : first + unit.block], format) for v in (a, b))
        c = tensor_core.add_block(c, left, right, np.True_, unit)
    return c


def in_jax(a, b, c, gpu):
    names = tensor_cores.read_as([a.dtype.name] * 2)
    unit = tensor_cores.unit_for(gpu, names, c.dtype.name)
    return _add_blocks(*(each.astype(np.float32) for each in (a.T, b.T, c)), names[0], unit)


def by_contract(a, b, c, gpu):
    """Calls `contract`, and so the CPU kernel. It starts from zero, so a first block makes c."""
    first = np.zeros(
        (2, len(c), tensor_cores.unit_for(gpu, [a.dtype.name] * 2, c.dtype.name).block)
    )
    (rest, exponent), scale = np.frexp(c.astype(np.float64)), 1.0
    for lane in range(3 if c.any() else 0):  # 8 bits at a time, with the exponent shared out.
        rest, digits = np.modf(rest * 256)
        scale /= 256
        first[:, :, lane] = (
            np.ldexp(digits / 256, exponent // 2),
            np.ldexp(256 * scale, -(-exponent // 2)),
        )
    a, b = (
        np.hstack([head.astype(a.dtype), each]) for head, each in zip(first, (a, b), strict=True)
    )
    numerics = jaxconv.Numerics(accumulate=gpu, accumulator=c.dtype, out_dtype=c.dtype)
    return jaxconv.contract("nk,nk->n", a, b, numerics=numerics)


def changed(unit, terms):
    """Returns wrong units, by name. A row shows no block that is longer than it."""
    other = "nearest" if unit.rounding == "toward_zero" else "toward_zero"
    return {
        "a bit more": dataclasses.replace(unit, kept_bits=unit.kept_bits + 1),
        "a bit fewer": dataclasses.replace(unit, kept_bits=unit.kept_bits - 1),
        "half the block": dataclasses.replace(unit, block=min(unit.block, terms) // 2),
        "other rounding": dataclasses.replace(unit, rounding=other),
    }


def check(path):
    """Prints a file's results, and returns whether it passed."""
    recordings, passed, rejected = load(path), True, {}
    for each in recordings:
        ways = {"oracle": oracle.tensor_core_dot, "scalar": oracle.scalar_tensor_core_dot}
        ways["JAX"] = in_jax
        if each.a.itemsize > 1 or not each.c.any():  # fp8 products cannot make any c.
            ways["contract"] = by_contract
        misses = {name: each.misses(compute) for name, compute in ways.items()}
        passed &= not any(misses.values())
        matched = ", ".join(f"{name} {len(each.d) - count}" for name, count in misses.items())
        print(f"{path.stem}, {each.c.dtype.name}: of {len(each.d)} rows, {matched} match")
        for name, unit in changed(each.unit, each.a.shape[1]).items():
            with mock.patch.object(tensor_cores, "UNITS", [unit]):
                rejected[name] = rejected.get(name, 0) + each.misses(oracle.tensor_core_dot)
    if not recordings:
        print(f"{path.stem}: no native instruction")
        return True
    print("  rows that reject " + ", ".join(f"{name}: {n}" for name, n in rejected.items()))
    return passed and all(rejected.values())


def main(folder):
    paths = sorted(pathlib.Path(folder).glob("*.npz"))
    names = {f"{gpu}_{format}" for gpu in tensor_cores.GPUS for format in DTYPES}
    if not paths or any(path.stem not in names for path in paths):
        return f"{folder} must hold .npz files, each named as in h100_bf16.npz."
    return int(not all(list(map(check, paths))))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
