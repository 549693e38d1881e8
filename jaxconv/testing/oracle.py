"""Convolutions, contractions and norms in NumPy, by the numerics contract.

They take `jaxconv`'s arguments, and share only the reading of those with it: no arithmetic. Exact
sums are in Python's integers. Fast sums are in float64: exact for dyadic data, and far more
accurate than float32 for any other.
"""

from typing import Any

import numpy as np

from jaxconv.spec import checks, conv_arguments
from jaxconv.testing.contraction import contract, contract_gradients
from jaxconv.testing.convolution import Problem
from jaxconv.testing.normalised import NormProblem
from jaxconv.testing.rounding import format_limits, round_to, store
from jaxconv.testing.step_six import activate, activation_slope
from jaxconv.testing.transposed import TransposedProblem

__all__ = [
    "activate",
    "activation_slope",
    "contract",
    "contract_gradients",
    "conv",
    "conv_gradients",
    "format_limits",
    "im2col",
    "rms_norm",
    "rms_norm_gradients",
    "round_to",
    "store",
]


def problem_of(x: Any, w: Any, bias: Any, positions: Any, op: Any, **options: Any) -> Problem:
    if options.get("return_prenorm"):
        raise ValueError(
            "return_prenorm=True asks for two results, and the oracle gives one; for the second, "
            "leave out norm and activation."
        )
    is_transposed = checks.choice("op", op, conv_arguments.BUILDERS) == "conv_transpose"
    kind = TransposedProblem if is_transposed else Problem
    return kind.build(x, w, bias, positions, op, **options)


def conv(
    x: Any, w: Any, bias: Any = None, *, positions: Any = None, op: str = "conv", **options: Any
) -> np.ndarray:
    """The result of `jaxconv.conv(x, w, bias, **options)`.

    Args:
      positions: An integer array of shape (P, 1 + rank), each row a batch index and then a spatial
        position of the output. Only those are computed, and the result is (P, Cout).
      op: "conv_transpose" or "causal_conv" for that function's result, without the history.
    """
    problem = problem_of(x, w, bias, positions, op, **options)
    return problem.as_output(problem.result())


def conv_gradients(
    cotangent: Any,
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    positions: Any = None,
    op: str = "conv",
    **options: Any,
) -> dict[str, np.ndarray]:
    """The cotangents of "x", "w", "bias", "residual", "gamma" and "history", where they are given.

    `cotangent` has the shape that `conv` returns. With `positions`, it is zero everywhere else.
    """
    problem = problem_of(x, w, bias, positions, op, **options)
    gradients = problem.gradients(problem.as_rows(cotangent))
    if options.get("history") is not None:
        time = problem.spec.time_axis
        length = np.shape(options["history"])[time]
        gradients["history"], gradients["x"] = np.split(gradients["x"], [length], time)
    return gradients


def rms_norm(x: Any, gamma: Any, **options: Any) -> np.ndarray:
    """The result of `jaxconv.rms_norm`, from float64."""
    return NormProblem.build(x, gamma, **options).result()


def rms_norm_gradients(cotangent: Any, x: Any, gamma: Any, **options: Any) -> dict[str, np.ndarray]:
    """The cotangents of "x" and "gamma"."""
    problem = NormProblem.build(x, gamma, **options)
    return problem.gradients(problem.as_rows(cotangent))


def im2col(
    x: Any, kernel_shape: tuple[int, ...], *, out_dtype: Any = None, **options: Any
) -> np.ndarray:
    """The result of `jaxconv.im2col`, by an index gather and a cast."""
    x = np.asarray(x)
    first = options.get("layout") == "channels_first"
    shape = (1, x.shape[1], *kernel_shape) if first else (*kernel_shape, x.shape[-1], 1)
    problem = Problem.build(x, np.zeros(shape, x.dtype), None, None, **options)
    columns = np.stack([window for *_, window in problem.windows()], axis=2 if first else 1)
    columns = columns.reshape(*problem.spec.geometry.y_shape[:-1], problem.spec.geometry.terms)
    return store(columns, np.dtype(x.dtype if out_dtype is None else out_dtype).name)
