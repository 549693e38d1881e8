"""A sweep's records as text."""

import collections
from collections.abc import Sequence

from jaxconv.sweep.results import PASSES, STATUSES, Record


def status(record: Record) -> str:
    if record["status"] == "pass":
        return "pass (interpreted)" if record["interpreted"] else "pass"
    return "-" if record["status"] == "unsupported" else record["status"].upper()


def render(records: Sequence[Record]) -> str:
    counts = collections.Counter(record["status"] for record in records)
    summary = ", ".join(f"{counts[each]} {each}" for each in STATUSES)
    if not counts["pass"] + counts["fail"] + counts["error"]:
        summary += ": nothing ran, which is not a pass"
    sections = (_statuses(records), _timings(records), _weighted(records), _notes(records), summary)
    return "\n\n".join(filter(None, sections))


def columns(rows: Sequence[Sequence[str]]) -> str:
    """Returns rows aligned in columns, or nothing if there is only a header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(lines) if len(rows) > 1 else ""


def _statuses(records: Sequence[Record]) -> str:
    implementations = list(dict.fromkeys(record["implementation"] for record in records))
    cells: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for record in records:
        cells[record["name"]][record["implementation"]] = status(record)
    rows = [[name, *(row.get(each, "") for each in implementations)] for name, row in cells.items()]
    return columns([["case", *implementations], *rows])


def _figures(records: Sequence[Record]) -> list[tuple[Record, str, Record]]:
    return [
        (record, PASSES[name], figures)
        for record in records
        for name, figures in (record["benchmark"] or {}).items()
    ]


def speedups(records: Sequence[Record]) -> dict[str, dict[str, float]]:
    """Returns each timing's ratio to each peer."""
    return {
        f"{record['name']}, {record['implementation']}, {name}": each["speedup"]
        for record, name, each in _figures(records)
        if each["speedup"]
    }


def _peers(records: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys(peer for *_, each in _figures(records) for peer in each["speedup"]))


def _timings(records: Sequence[Record]) -> str:
    peers = _peers(records)
    header = ["case", "implementation", "pass", "ms", "GFLOP/s", "temp MiB"]
    rows = [
        [
            record["name"],
            record["implementation"],
            name,
            f"{each['seconds'] * 1e3:.3f}",
            f"{each['flops_per_second'] / 1e9:.1f}",
            "" if each["temporary_bytes"] is None else f"{each['temporary_bytes'] / 2**20:.1f}",
            *(f"{each['speedup'][peer]:.2f}x" if peer in each["speedup"] else "" for peer in peers),
        ]
        for record, name, each in _figures(records)
    ]
    return columns([header + [f"vs {peer}" for peer in peers], *rows])


def _weighted(records: Sequence[Record]) -> str:
    """Returns the speed-up of a model that spends each `flop_share` of its FLOPs in that case."""
    groups = collections.defaultdict(list)
    for record, name, each in _figures(records):
        if share := record["case"]["flop_share"]:
            key = (record["case"]["dtype"], record["implementation"], name)
            groups[key].append((share / each["flops_per_second"], each["speedup"]))

    def speedup(layers: list[tuple[float, dict[str, float]]], peer: str) -> str:
        if any(peer not in ratios for _, ratios in layers):
            return ""
        theirs = sum(seconds * ratios[peer] for seconds, ratios in layers)
        return f"{theirs / sum(seconds for seconds, _ in layers):.2f}x"

    peers = _peers(records)
    rows = [[*key, *(speedup(layers, peer) for peer in peers)] for key, layers in groups.items()]
    header = ["weighted by flop_share", "implementation", "pass", *(f"vs {each}" for each in peers)]
    return columns([header, *rows])


def _notes(records: Sequence[Record]) -> str:
    skipped = collections.Counter(
        (record["implementation"], record["message"])
        for record in records
        if record["status"] == "unsupported"
    )
    lines = [f"- {name} skipped {count}: {why}" for (name, why), count in skipped.items()]
    lines += dict.fromkeys(
        f"- {record['implementation']} had {record['message']}"
        for record in records
        if record["status"] == "pass" and record["message"]
    )
    lines += [
        f"{status(record)} {record['name']}, {record['implementation']}: {record['message']}"
        + (f"\n  {record['diagnosis']}" if record["diagnosis"] else "")
        for record in records
        if record["status"] in ("fail", "error")
    ]
    lines += dict.fromkeys(
        f"{peer} could not run {record['name']}: {why}"
        for record, _, each in _figures(records)
        for peer, why in each["peer_errors"].items()
    )
    return "\n".join(lines)
