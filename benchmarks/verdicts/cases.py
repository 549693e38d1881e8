"""Seeded problems whose right outputs `verify` must pass, and their data.

The peers' process imports this too, so it needs only NumPy and ml_dtypes, and runs on Python 3.11.
"""

import dataclasses
import itertools
import math
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.verdicts import sums, tensor_cores
from benchmarks.verdicts.formats import DTYPES

PEERS = ("PyTorch", "onnxruntime")
METHODS = (*sums.SUMS, *tensor_cores.GPUS)
DATA = ("normal", "positive", "relu", "smooth", "constant")
SHORTEST, LONGEST = 27, 400_000

_USUAL_DATA = DATA[:3]
_Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case:
    """One pass of a convolution or a GEMM. Convolutions are channels-first, as both peers' are."""

    source: str  # One of `METHODS` or `PEERS`.
    op: str  # "conv1d", "conv2d", "conv3d", "conv_transpose" or "matmul".
    gradient: str | None  # "x", "w" or "bias", or None for the forward pass.
    dtype: str
    out_dtype: str
    data: str
    terms: int  # The length of this pass's sums, counting padding and the zeros between strides.
    x_shape: _Shape
    w_shape: _Shape
    y_shape: _Shape
    has_bias: bool = False
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    groups: int = 1
    seed: int

    @property
    def pass_name(self) -> str:
        return f"gradient of {self.gradient}" if self.gradient else "forward"

    @property
    def name(self) -> str:
        """A name for its file, which differs between any two cases."""
        return f"{self.source}-{self.op}-{zlib.crc32(repr(self).encode()):08x}".replace(" ", "_")

    @property
    def geometry(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("stride", "padding", "dilation", "groups")}

    @property
    def shapes(self) -> dict[str, _Shape]:
        """The shapes of the inputs."""
        shapes = {"x": self.x_shape, "w": self.w_shape}
        if self.has_bias:
            shapes["bias"] = self.y_shape[1:2]
        if self.gradient:
            shapes["dy"] = self.y_shape
        return shapes

    def __str__(self) -> str:
        types = self.dtype + (f" to {self.out_dtype}" if self.out_dtype != self.dtype else "")
        return (
            f"{self.source}, {self.op} {self.pass_name}, {types}, {self.data} data, "
            f"{self.terms:,} terms ({self.name})"
        )


def make_arrays(case: Case) -> dict[str, np.ndarray]:
    """Returns the inputs. One factor of each product is scaled, so that the sums fit in float16."""
    rng, arrays = np.random.default_rng(case.seed), {}
    for name, shape in case.shapes.items():
        values = _values(case.data, name, shape, rng)
        if name == ("dy" if case.gradient else "w"):
            values *= 1 / math.sqrt(case.terms)
        arrays[name] = values.astype(case.dtype)
    return arrays


def _values(data: str, name: str, shape: _Shape, rng: np.random.Generator) -> np.ndarray:
    if data == "constant":
        return np.full(shape, rng.uniform(0.1, 1), np.float32)
    if data == "smooth" and name == "x":  # As an image is: bright, and slow to change.
        phases = sum(rng.uniform(0.01, 0.2) * index for index in np.indices(shape, sparse=True))
        return (1 + np.sin(phases) / 2).astype(np.float32)
    values = rng.standard_normal(shape, np.float32)
    if data == "positive":
        return np.abs(values)
    if data == "relu" and name == "x":
        return np.maximum(values, 0)
    if data == "relu" and name == "dy":  # A ReLU after the layer zeroes half of its gradient.
        return values * (rng.random(shape) < 0.5)
    return values


def checksum(arrays: dict[str, np.ndarray]) -> int:
    """Returns a number by which to tell that a saved output was computed from these inputs."""
    return zlib.crc32(b"".join(array.tobytes() for array in arrays.values()))


def _gemm(gradient: str | None, terms: int, rng: np.random.Generator) -> dict[str, Any]:
    """Returns the fields of a GEMM in which this pass sums `terms` terms."""
    m, k, n = rng.integers(*((7, 13) if terms > 50_000 else (12, 40)), 3).tolist()
    m, k, n = {None: (m, terms, n), "x": (m, k, terms), "w": (terms, k, n)}[gradient]
    return {"terms": terms, "x_shape": (m, k), "w_shape": (k, n), "y_shape": (m, n)}


def _conv(op: str, gradient: str | None, terms: int, rng: np.random.Generator) -> dict[str, Any]:
    """Returns the fields of a convolution in which this pass sums up to about `terms` terms."""
    is_long, is_transposed = terms > 50_000, op == "conv_transpose"
    rank = 2 if is_transposed else int(op[4])
    kernel = int(rng.choice([3, 9] if rank == 1 else [3] if rank == 3 else [1, 3, 3]))
    stride, dilation, groups = (1 if is_long else int(rng.choice([1, 1, 2])) for _ in range(3))
    padding, taps = int(rng.integers(kernel // 2 + 1)), kernel**rank
    has_bias = gradient == "bias" or bool(rng.random() < 0.7)

    # The positions of the smaller of x and y, and the channels of one group.
    batch, extent = (1, (9, 3, 2)[rank - 1]) if is_long else (2, (24, 5, 3)[rank - 1])
    small = [extent + int(rng.integers(2)) for _ in range(rank)]
    inputs, outputs = rng.integers(*((4, 8) if is_long else (6, 17)), 2).tolist()
    if gradient is None:
        inputs = terms // taps
    elif gradient == "x":
        outputs = terms // taps
    else:
        if gradient == "bias" and terms > 5000:
            inputs, outputs, stride = 1, 16, 1  # The forward pass would take most of the time.
        batch = int(rng.integers(1, 3)) if terms >= 100 else 1
        small = [3 if terms < 1000 else 8] * (rank - 1)
        small.append(terms // (batch * math.prod(small)))

    window = dilation * (kernel - 1) + 1
    large = [(n - 1) * stride + window - 2 * padding for n in small]
    x_size, y_size = (small, large) if is_transposed else (large, small)
    w_channels = (groups * inputs, outputs) if is_transposed else (groups * outputs, inputs)
    lengths = {
        None: taps * inputs,
        "x": taps * outputs,
        "w": batch * math.prod(small),
        "bias": batch * math.prod(y_size),
    }
    return {
        "terms": lengths[gradient],
        "x_shape": (batch, groups * inputs, *x_size),
        "w_shape": (*w_channels, *[kernel] * rank),
        "y_shape": (batch, groups * outputs, *y_size),
        "has_bias": has_bias,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
    }


def _draw(
    source: str, op: str, gradient: str | None, dtype: str, data: str, lengths: _Shape, seed: int
) -> Case:
    """Returns a case whose sums' length is log-uniform between the two `lengths`."""
    key = repr((source, op, gradient, dtype, data, lengths))
    rng = np.random.default_rng([seed, zlib.crc32(key.encode())])
    terms = round(math.exp(rng.uniform(*np.log(lengths))))
    fields = _gemm(gradient, terms, rng) if op == "matmul" else _conv(op, gradient, terms, rng)
    # A float32 result shows the errors of a sum that a rounding to half precision would hide.
    is_wide = source in METHODS and rng.random() < 0.4
    return Case(
        source=source,
        op=op,
        gradient=gradient,
        dtype=dtype,
        out_dtype="float32" if is_wide else dtype,
        data=data,
        seed=int(rng.integers(2**32)),
        **fields,
    )


def _numpy_cases(method: str, seed: int) -> Iterator[Case]:
    ranges = (SHORTEST, SHORTEST), (100, 3000), (3000, 50_000), (LONGEST, LONGEST)
    kinds = [
        *itertools.product(_USUAL_DATA, ranges),
        *itertools.product(DATA[len(_USUAL_DATA) :], ranges[1:3]),
    ]
    for turn, dtype in enumerate(DTYPES):
        if method in tensor_cores.GPUS and dtype not in tensor_cores.GPUS[method]:
            continue
        for index, (data, lengths) in enumerate(kinds, start=turn):
            op = "matmul" if index % 3 == 0 and method != "from the bias" else "conv2d"
            case = _draw(method, op, None, dtype, data, lengths, seed)
            yield dataclasses.replace(case, has_bias=True) if method == "from the bias" else case


def _peer_cases(peer: str, seed: int) -> Iterator[Case]:
    ops = "conv1d", "conv2d", "conv3d", "conv_transpose", "matmul"
    is_torch = peer == "PyTorch"
    gradients = (None, "x", "w", "bias") if is_torch else (None,)
    dtypes = DTYPES if is_torch else DTYPES[:2]  # onnxruntime has no bfloat16 Conv on a CPU.
    for turn, (op, gradient, dtype) in enumerate(itertools.product(ops, gradients, dtypes)):
        if (op, gradient) == ("matmul", "bias"):
            continue
        kinds = [
            *itertools.product(_USUAL_DATA, [(SHORTEST, 1000), (1000, 50_000)]),
            (_USUAL_DATA[(turn + turn // 3) % 3], (100_000, LONGEST)),
        ]
        for data, lengths in kinds:
            yield _draw(peer, op, gradient, dtype, data, lengths, seed)


def make_cases(source: str, seed: int = 0) -> list[Case]:
    """Returns the cases of one of `METHODS` or `PEERS`."""
    return list(_peer_cases(source, seed) if source in PEERS else _numpy_cases(source, seed))
