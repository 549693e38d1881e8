"""Pictures of a verdict, and of a benchmark's ratios. They need the `plot` extra."""

import importlib.util
import itertools
import pathlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from jaxconv.check import elements
from jaxconv.check.verdict import Verdict

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".svg", ".pdf")
_MOST_CELLS = 200


def check(path: pathlib.Path) -> None:
    """Raises ValueError, before any work is done, if a plot could not be saved there."""
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("it needs matplotlib; install that, or jaxconv's `plot` extra.")
    if path.suffix.lower() not in _SUFFIXES or not path.parent.is_dir() or path.is_dir():
        raise ValueError(f"name a {' or '.join(_SUFFIXES)} file, in a folder that exists.")


def _figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def draw_errors(verdict: Verdict, path: pathlib.Path) -> None:
    from matplotlib.colors import LogNorm

    rows, errors = verdict.problem.rows, verdict.errors()
    with np.errstate(all="ignore"):
        ratios = np.where(
            verdict.wrong | (errors > 0), np.nan_to_num(errors / verdict.allowed, nan=1e9), 0
        )
    names, shape = rows.axis_names, rows.shape
    pairs = _axis_pairs(names)
    figure = _figure(4.6 * (len(pairs) + 1), 4)
    *maps, histogram = figure.subplots(1, len(pairs) + 1)
    indices = rows.indices(verdict.chosen)
    for panel, pair in zip(maps, pairs, strict=True):
        sizes = [1 if axis is None else shape[axis] for axis in pair]
        cells = np.full([min(size, _MOST_CELLS) for size in sizes], np.nan)
        where = tuple(
            0 * indices[0] if axis is None else indices[axis] * count // size
            for axis, count, size in zip(pair, cells.shape, sizes, strict=True)
        )
        np.fmax.at(cells, where, ratios.clip(1e-3, 1e3))
        extent = (-0.5, sizes[1] - 0.5, sizes[0] - 0.5, -0.5)
        image = panel.imshow(
            cells,
            "coolwarm",
            LogNorm(1e-3, 1e3),
            aspect="auto",
            extent=extent,
            interpolation="none",
        )
        panel.set(ylabel="" if pair[0] is None else names[pair[0]], xlabel=names[pair[1]])
        panel.locator_params(integer=True, min_n_ticks=1)
    unsampled = " (white: not sampled)" if len(verdict.chosen) < rows.count else ""
    figure.colorbar(image, ax=maps, label=f"largest error / bound{unsampled}")
    _draw_ulps(histogram, np.where(errors > 0, elements.ulps(verdict.actual, verdict.expected), 0))
    figure.suptitle(" ".join(str(verdict).splitlines()[: 1 + len(verdict.causes)]), wrap=True)
    figure.savefig(path)


def _axis_pairs(names: tuple[str, ...]) -> list[tuple[int | None, int]]:
    """Returns pairs of axes to map the errors over, which between them show every axis."""
    axes = list(range(len(names)))
    if "channel" in names:
        item, channel = 0, names.index("channel")
        spatial = [axis for axis in axes if axis not in (item, channel)]
        pairs: list[tuple[int | None, int]] = [*itertools.pairwise(spatial[-2:])]
        if len(spatial) not in (0, 2):
            pairs.append((channel, spatial[0]))
        return [*pairs, (item, channel)]
    return [(axes[i - 1] if i else None, axes[i]) for i in axes[::-2]]


def _draw_ulps(panel: "Axes", ulps: np.ndarray) -> None:
    counts = np.bincount(np.frexp(ulps.ravel())[1])
    panel.bar(range(len(counts)), counts, log=True)
    ticks = range(0, len(counts), -(-len(counts) // 8))
    panel.set_xticks(ticks, [str(tick) if tick < 3 else f"$2^{{{tick - 1}}}$" for tick in ticks])
    panel.set(xlabel="ULPs from the exact result, at least", ylabel="elements")


def draw_ratios(ratios: Mapping[str, Mapping[str, float]], path: pathlib.Path) -> None:
    """Draws each row's speed-up over each peer."""
    figure = _figure(10, min(1.5 + 0.25 * len(ratios), 300))
    panel = figure.subplots()
    for peer in dict.fromkeys(peer for row in ratios.values() for peer in row):
        values = [row.get(peer, np.nan) for row in ratios.values()]
        panel.plot(values, range(len(ratios)), "o", label=f"against {peer}")
    panel.axvline(1, color="grey")
    panel.set_xscale("log", base=2)
    panel.xaxis.set_major_formatter("{x:g}x")
    panel.set_yticks(range(len(ratios)), ratios, parse_math=False)
    panel.set(xlabel="the peer's time over this one's", ylim=(len(ratios) - 0.5, -0.5))
    panel.grid(alpha=0.3)
    panel.legend()
    figure.savefig(path)
