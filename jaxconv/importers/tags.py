"""Reads oneDNN's memory format tags, such as "acdb", "axb" and "nhwc", as axis orders."""

import string

from jaxconv.importers.descriptor import Layer


def order(tag: str, axes: str) -> str | None:
    """Returns the letters of `axes` in a tag's order, or None if the tag is not a permutation."""
    if tag == "any":
        return axes
    letters = string.ascii_lowercase[: len(axes)]
    spelled = tag.replace("x", "".join(each for each in letters[2:] if each not in tag))
    if sorted(spelled) == sorted(letters):
        return spelled.translate(str.maketrans(letters, axes))
    return tag if sorted(tag) == sorted(axes) else None


def layer_order(option: str, tag: str, layer: Layer, driver: str) -> str | None:
    """Returns the order that "stag", "wtag" or "dtag" gives its array, if an order can state it."""
    spatial = "dhw"[3 - len(layer.axes) :]
    if option == "wtag":
        found = _weight_order(tag, spatial, layer.groups, is_transposed=driver == "deconv")
    else:
        found = order(tag, "nc" if (option, driver) == ("dtag", "ip") else f"nc{spatial}")
    # The axes that an inner product lacks have size 1.
    return found and found + "".join(axis for axis in spatial or "w" if axis not in found)


def _weight_order(tag: str, spatial: str, groups: int | None, *, is_transposed: bool) -> str | None:
    channels = "io" if is_transposed else "oi"
    if tag == "any":
        return channels + spatial
    if groups is None:
        return order(tag, f"oi{spatial}")
    # The tag has an axis for the group, which jaxconv merges with the first of its channel axes.
    found = order(tag, f"goi{spatial}")
    return found.replace("g", "") if found and (groups == 1 or f"g{channels[0]}" in found) else None
