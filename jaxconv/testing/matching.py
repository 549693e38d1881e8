"""Compares two pytrees of arrays in one assertion."""

from typing import Any

import jax

from jaxconv.check.report import ValidationReport

_CHECKS = {
    "bitwise": ValidationReport.check_bitwise,
    "ulps": ValidationReport.check_ulps,
    "nmse": ValidationReport.check_nmse,
    "n": ValidationReport.check_by_accumulations,
}


def assert_matches_reference(actual: object, expected: object, **options: Any) -> None:
    """Compares two pytrees of arrays, and raises one AssertionError that lists every failure.

    By default each pair gets `ValidationReport.check`. One of `bitwise=True`, `ulps=`, `nmse=` and
    `n=` (a number of accumulations) picks another check. All other options go to the check. Any
    option may be a pytree like `expected`, with a value for each array.
    """
    if not options.get("bitwise", True):
        del options["bitwise"]
    chosen = [name for name in options if name in _CHECKS]
    tolerances = [name for name in options if name in ("rtol", "atol")]
    if chosen and len(chosen) + bool(tolerances) > 1:
        raise ValueError(f"{' and '.join(chosen + tolerances)} ask for different checks; keep one.")
    check: Any = _CHECKS[chosen[0]] if chosen else ValidationReport.check
    options.pop("bitwise", None)

    got, wanted = _named(actual), _named(expected)
    structures: Any = jax.tree.structure(actual), jax.tree.structure(expected)
    if structures[0] != structures[1]:
        raise AssertionError(
            f"The trees differ. Missing: {[name for name in wanted if name not in got]}. "
            f"Unexpected: {[name for name in got if name not in wanted]}.\n"
            f"  got {structures[0]}\n  expected {structures[1]}"
        )
    if not wanted:
        raise AssertionError(f"expected={expected!r} holds no arrays, so nothing was compared.")
    columns = {name: _for_each_leaf(name, value, structures[1]) for name, value in options.items()}
    report = ValidationReport()
    for leaf, (name, array) in enumerate(wanted.items()):
        check(report, name, got[name], array, **{key: row[leaf] for key, row in columns.items()})
    if report.errors:
        summary = f"{len(report.errors)} of {report.checks} tensors failed to match the reference"
        raise AssertionError("\n  ".join([summary, *map(str, report.errors)]))


def _named(tree: object) -> dict[str, object]:
    leaves = jax.tree.leaves_with_path(tree)
    names = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in leaves]
    if len(set(names)) < len(names):  # A key may itself hold a dot.
        names = [jax.tree_util.keystr(path) for path, _ in leaves]
    return {name or "output": leaf for name, (_, leaf) in zip(names, leaves, strict=True)}


def _for_each_leaf(name: str, value: object, structure: Any) -> list[object]:
    if jax.tree_util.treedef_is_leaf(jax.tree.structure(value)):
        return [value] * structure.num_leaves
    try:
        return structure.flatten_up_to(value)
    except ValueError:
        raise ValueError(f"{name}={value!r}; pass one value, or a tree like {structure}.") from None
