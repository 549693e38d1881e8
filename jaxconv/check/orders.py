"""Axis orders in memory, spelled as in "nchw" and "ohwi"."""

import numpy as np

from jaxconv.spec.layout import Layout


def of_layout(layout: Layout, rank: int) -> dict[str, str]:
    """Returns the orders of the arrays that `conv` takes and returns."""
    spatial = "dhw"[-rank:]
    data, w = "".join(layout.stored(f"n{spatial}c")), "".join(layout.stored_weights(f"{spatial}io"))
    return {"x": data, "w": w, "residual": data, "y": data}


def parse(name: str, value: object, usual: str) -> str:
    order = value.lower().replace("l", "w") if isinstance(value, str) else ""
    if sorted(order) != sorted(usual):
        raise ValueError(f"{name}={value!r}; pass the letters of {usual!r}, outermost axis first.")
    return order


def moved(array: np.ndarray, order: str, wanted: str) -> np.ndarray:
    """Returns a view of an array with its axes in another order."""
    return array.transpose([order.index(axis) for axis in wanted])


def shape_in(wanted: str, shape: tuple[int, ...], order: str) -> tuple[int, ...]:
    return tuple(shape[order.index(axis)] for axis in wanted)


def misread(array: np.ndarray, order: str, written_as: str, read_as: str) -> np.ndarray:
    """Returns what an array becomes if it is stored in one order and loaded in another."""
    memory = moved(array, order, written_as).reshape(shape_in(read_as, array.shape, order))
    return moved(memory, read_as, order)
