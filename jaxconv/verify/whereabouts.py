"""Where the wrong elements of an output lie."""

import itertools

import numpy as np

from jaxconv.testing import rounding
from jaxconv.verify.subject import ConvSubject, Subject

_MOST_RANGES = 4


def describe(subject: Subject, picks: np.ndarray, wrong: np.ndarray) -> list[str]:
    """Phrases that are true of all the wrong elements, and not of all the checked ones."""
    found = []
    if isinstance(subject, ConvSubject):
        border = subject.reads_padding(picks)
        if not wrong[~border].any() and not border.all():
            found.append("only at borders, where the window reads padding")
    shape = subject.output.shape or (1,)
    for name, size, index in zip(subject.axis_names, shape, subject.indices(picks), strict=True):
        bad, checked = np.unique(index[wrong]), np.unique(index)
        # A few scattered errors miss some indices by chance.
        is_confined = (len(bad) / len(checked)) ** wrong.sum() * len(checked) <= 1
        if (
            len(bad) < len(checked)
            and is_confined
            and (phrase := _phrase(name, size, bad, checked))
        ):
            found.append(phrase)
    found = found or ["in no one part of the output"]
    if count := (~np.isfinite(rounding.widen(subject.actual(picks)[wrong]))).sum():
        found.append(f"{count:,} of them are inf or NaN")
    return found


def _phrase(name: str, size: int, bad: np.ndarray, checked: np.ndarray) -> str | None:
    places = np.searchsorted(checked, bad)
    runs = [
        [int(checked[place]) for _, place in run]
        for _, run in itertools.groupby(enumerate(places), key=lambda pair: pair[1] - pair[0])
    ]
    if len(runs) == 1 and len(bad) > 1 and bad[-1] == size - 1:
        return f"only in the last {size - bad[0]:,} of {size:,} {name}s"
    if len(runs) <= _MOST_RANGES:
        listed = ", ".join(f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs)
        return f"only in {name}{'s' * (len(bad) > 1)} {listed} (of {size:,})"
    if (period := int(np.gcd.reduce(np.diff(bad)))) > 1:
        return f"only in {name}s that leave {bad[0] % period} when divided by {period}"
    return None
