"""Measures each portable elementary function's error on float32 inputs, against higher precision.

python -m benchmarks.elementary [COUNT]

The inputs, 10⁸ by default, are spread evenly over all bit patterns. A second operand is drawn so
that most results are finite. Where a result is not the oracle's, mpmath says which one is right,
so that must be installed.
"""

import sys

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
from jax import lax

import jaxconv
from jaxconv.oracle.elementary import FUNCTIONS, elementary

CHUNK = 2**21
IN_MPMATH = {
    "erf_inv": mpmath.erfinv,
    "exp2": lambda x: 2**x,
    "log2": lambda x: mpmath.log(x, 2),
    "logistic": mpmath.sigmoid,
    "pow": mpmath.power,
    "rsqrt": lambda x: 1 / mpmath.sqrt(x),
    "div": mpmath.fdiv,
}


@np.errstate(all="ignore")
def inputs(name, first):
    numbers = np.arange(first, first + CHUNK, dtype=np.uint32)
    x = (numbers * np.uint32(2654435761)).view(np.float32)  # An odd factor repeats no pattern.
    if name == "pow":
        logarithms = np.random.default_rng(first).uniform(-150, 128, CHUNK)
        return abs(x), (logarithms / np.log2(abs(x))).astype(np.float32)
    other = (numbers * np.uint32(2246822519)).view(np.float32)
    return (x, other) if name in ("div", "rem") else (x,)


def ulps(name, result, *arguments):
    true = (IN_MPMATH.get(name) or getattr(mpmath, name))(*map(mpmath.mpf, map(float, arguments)))
    exponent = max(mpmath.frexp(true)[1] - 24, -149)
    return float(abs(float(result) - true) / mpmath.ldexp(1, exponent))


def main(count=10**8):
    mpmath.mp.prec, exact, worst = 200, jaxconv.Numerics(accumulate="exact"), 0.0
    print(f"{'':10}{'inputs':>12}{'not oracle':>12}{'misrounded':>12}{'their ULPs':>14}")
    for name in FUNCTIONS:
        function = jax.jit(jaxconv.with_numerics(getattr(lax, name, jnp.log2), exact))
        errors, firsts = [], range(0, int(count), CHUNK)
        for first in firsts:
            arrays = inputs(name, first)
            actual = np.asarray(function(*arrays))
            differs = actual.view(np.int32) != elementary(name, *arrays).view(np.int32)
            rows = zip(*(each[differs] for each in (actual, *arrays)), strict=True)
            errors += [ulps(name, *row) for row in rows]
        wrong = [each for each in errors if not each <= 0.5]
        worst = np.max([worst, *wrong])
        counts = f"{len(firsts) * CHUNK:12}{len(errors):12}{len(wrong):12}"
        most = f"{max(wrong):.9f}" if wrong else ""
        print(
            f"{name:10}{counts}{most:>14}",
            flush=True,
        )
    return int(not worst <= 1)


if __name__ == "__main__":
    sys.exit(main(*map(float, sys.argv[1:])))
