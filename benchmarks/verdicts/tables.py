"""Markdown tables."""

from collections.abc import Callable, Iterable, Sequence


def grouped[Item, Key](items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Returns the items by key, in the order in which the keys first appear."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")


def print_list(title: str, lines: Sequence[str]) -> None:
    """Prints a titled list, unless it is empty."""
    if lines:
        print(f"\n### {title}\n", *(f"- {line}" for line in lines), sep="\n")
