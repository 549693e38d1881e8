"""Plants faults in a NumPy kernel, and counts those that `verify` catches and names.

    python -m benchmarks.verdicts.faults

The same outputs are compared with a float64 result by two usual rules: `allclose` at PyTorch's
default tolerances, and Composable Kernel's. The exit status is 1 if `verify` misses a target.
"""

import argparse
import dataclasses
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import tqdm

from benchmarks.verdicts import reference, tables
from benchmarks.verdicts.formats import DTYPES
from benchmarks.verdicts.kernel import Kernel
from benchmarks.verdicts.layers import LAYERS, Layer
from benchmarks.verdicts.planted import FAULTS
from jaxconv import testing
from jaxconv.check.problems import ConvProblem

DEFAULT_PATTERN = "default"  # What `jaxconv generate` writes. These two targets are for it.
LEAST_CAUGHT, LEAST_NAMED = 0.98, 0.70

# The defaults of `torch.testing.assert_close`.
_RTOL, _ATOL = {"float32": 1.3e-6, "float16": 1e-3, "bfloat16": 1.6e-2}, 1e-5


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """What the three rules made of one output. A `fault` of None is the right kernel."""

    fault: str | None
    pattern: str
    dtype: str
    terms: int
    changed: bool  # Whether the output differs from the right kernel's.
    true_causes: frozenset[str]
    ok: bool
    is_conclusive: bool
    cause: str | None
    fails_allclose: bool
    fails_composable_kernel: bool

    @property
    def caught(self) -> bool:
        """Whether `verify` found a changed output wrong. An inconclusive verdict does not count."""
        return self.changed and not self.ok and self.is_conclusive

    @property
    def named(self) -> bool:
        return self.caught and self.cause in self.true_causes

    @property
    def wrongly_named(self) -> bool:
        return self.changed and self.cause is not None and self.cause not in self.true_causes

    def __str__(self) -> str:
        return f"{self.fault or 'no fault'}, {self.dtype}, {self.terms:,} terms"


def make_arrays(layer: Layer, dtype: str, pattern: str, seed: int) -> dict[str, np.ndarray]:
    """Returns the inputs that `jaxconv generate` writes for the layer."""
    problem = ConvProblem(
        name="planted",
        size=layer.size,
        batch=layer.batch,
        in_channels=layer.groups * layer.group_channels,
        out_channels=layer.out_channels,
        kernel=layer.kernel,
        bias=layer.bias,
        residual=layer.residual,
        dtype=dtype,
        seed=seed,
        **layer.options,
    )
    (chosen,) = problem.with_pattern(None if pattern == DEFAULT_PATTERN else pattern).patterns
    return problem.make_arrays(chosen)


def _measure_layer(
    layer: Layer, faults: Iterable[str], dtype: str, pattern: str, seed: int
) -> Iterator[Result]:
    """Yields the result of the right kernel, and then those of the faults."""
    arrays = make_arrays(layer, dtype, pattern, seed)
    expected = reference.convolve(layer, arrays).astype(dtype)

    def judge(y: np.ndarray) -> Result:
        verdict = testing.verify(y=y, **arrays, **layer.options)
        wide = y.astype(np.float64), expected.astype(np.float64)
        return Result(
            fault=None,
            pattern=pattern,
            dtype=dtype,
            terms=layer.terms,
            changed=False,
            true_causes=frozenset(),
            ok=bool(verdict.ok),
            is_conclusive=bool(verdict.is_conclusive),
            cause=verdict.cause,
            fails_allclose=not np.allclose(*wide, rtol=_RTOL[dtype], atol=_ATOL),
            fails_composable_kernel=not testing.ValidationReport().check_by_accumulations(
                "y", y, expected, layer.terms, accumulator="float32"
            ),
        )

    right = Kernel(layer, arrays).run()
    yield (unchanged := judge(right))
    for name in faults:
        kernel = FAULTS[name](layer, arrays, seed)
        y = kernel.run()
        changed = not np.array_equal(y, right)
        result, causes = judge(y) if changed else unchanged, frozenset(kernel.causes())
        yield dataclasses.replace(result, fault=name, changed=changed, true_causes=causes)


def measure(
    *,
    patterns: Iterable[str] = (DEFAULT_PATTERN,),
    faults: Sequence[str] = tuple(FAULTS),
    lengths: Iterable[int] = tuple(LAYERS),
    dtypes: Iterable[str] = DTYPES,
    seed: int = 0,
) -> list[Result]:
    """Returns a result for each combination, and one for the right kernel on each layer used."""
    layers = [
        (layer, names, dtype, pattern)
        for pattern, dtype, length in itertools.product(patterns, dtypes, lengths)
        for layer, names in _by_layer(faults, LAYERS[length]).items()
    ]
    progress = tqdm.tqdm(layers, unit="layer", leave=False, disable=None)
    return [result for each in progress for result in _measure_layer(*each, seed)]


def _by_layer(faults: Iterable[str], layer: Layer) -> dict[Layer, list[str]]:
    return tables.grouped(faults, lambda name: FAULTS[name].adapted(layer))


def missed_targets(results: Sequence[Result]) -> list[str]:
    """Returns a sentence for each target that the results miss."""
    missed = []
    changed = [each for each in results if each.changed and each.pattern == DEFAULT_PATTERN]
    for verb, least in (("caught", LEAST_CAUGHT), ("named", LEAST_NAMED)):
        if (count := sum(getattr(each, verb) for each in changed)) < least * len(changed):
            missed.append(f"{count} of {len(changed)} faults were {verb}: under {least:.0%}.")
    if count := sum(each.wrongly_named for each in results):
        missed.append(f"{count} faults were wrongly named.")
    if count := sum(each.fault is None and not each.ok for each in results):
        missed.append(f"The right kernel did not pass on {count} layers.")
    return missed


_COUNTS = {
    "Caught": "caught",
    "Named": "named",
    "Wrongly named": "wrongly_named",
    "Caught by `allclose`": "fails_allclose",
    "Caught by CK's rule": "fails_composable_kernel",
}
_HEADER = ("Planted", "Changed", *_COUNTS)
_RIGHT_HEADER = [f"Right outputs failed by {rule}" for rule in ("`verify`", "`allclose`", "CK")]


def _counts(results: Sequence[Result], *, with_shares: bool = False) -> list[object]:
    changed = [each for each in results if each.changed]
    counts = [sum(getattr(each, field) for each in changed) for field in _COUNTS.values()]
    cells = [f"{n} ({n / len(changed):.1%})" if with_shares and changed else n for n in counts]
    return [sum(each.fault is not None for each in results), len(changed), *cells]


def _right_counts(results: Sequence[Result]) -> list[str]:
    right = [each for each in results if each.fault is None]
    failed = [(not each.ok, each.fails_allclose, each.fails_composable_kernel) for each in right]
    return [f"{count} of {len(right)}" for count in np.sum(failed, axis=0)]


def _print_pattern(pattern: str, results: Sequence[Result]) -> None:
    print(f"\n## `{pattern}` data")
    by_layer = tables.grouped(results, lambda each: (each.dtype, f"{each.terms:,}"))
    rows = [[*key, *_counts(group), *_right_counts(group)] for key, group in by_layer.items()]
    rows.append(["All", "", *_counts(results, with_shares=True), *_right_counts(results)])
    tables.print_table("By type and length", ["Type", "Terms", *_HEADER, *_RIGHT_HEADER], rows)

    by_fault = tables.grouped(results, lambda each: each.fault)
    rows = [[f"`{name}`", *_counts(by_fault[name])] for name in FAULTS if name in by_fault]
    tables.print_table("By fault", ["Fault", *_HEADER], rows)

    misses = [each for each in results if each.changed and not each.caught]
    tables.print_list(
        "Missed", [f"{each}{'' if each.is_conclusive else ': inconclusive'}" for each in misses]
    )
    wrong = [each for each in results if each.wrongly_named]
    tables.print_list("Wrongly named", [f'{each}: "{each.cause}"' for each in wrong])
    alarms = [each for each in results if each.fault is None and not each.ok]
    tables.print_list("False alarms", [f"{each}: {each.cause or 'no cause'}" for each in alarms])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--patterns", nargs="+", default=[DEFAULT_PATTERN], help="data patterns")
    parser.add_argument(
        "--faults", nargs="+", default=[*FAULTS], choices=FAULTS, metavar="NAME", help="%(choices)s"
    )
    parser.add_argument("--lengths", nargs="+", default=[*LAYERS], choices=LAYERS, type=int)
    parser.add_argument("--dtypes", nargs="+", default=DTYPES, choices=DTYPES)
    parser.add_argument("--seed", type=int, default=0, help="sets the data and where faults lie")
    results = measure(**vars(parser.parse_args()))
    for pattern, group in tables.grouped(results, lambda each: each.pattern).items():
        _print_pattern(pattern, group)
    missed = missed_targets(results)
    print("", *(missed or ["No target is missed."]), sep="\n")
    if all(each.pattern != DEFAULT_PATTERN for each in results):
        print(f"The shares caught and named have targets only on `{DEFAULT_PATTERN}` data.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
