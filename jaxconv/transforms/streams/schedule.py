"""`Schedule`: how late each signal runs, and how much of its past the state keeps."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from jaxconv.transforms.streams import graph
from jaxconv.transforms.streams.graph import Constant, Edge, Kind, Node, Signal


class Timing(NamedTuple):
    """How a node is run.

    Attributes:
      delay: How many steps before the end of the current chunk its newest one is.
      is_stored: Whether each step is computed once. If not, each reader computes what it reads.
    """

    delay: int
    is_stored: bool


class Schedule:
    """The timing of a graph. With `like`, it is that of another schedule for the same steps.

    Attributes:
      units: The number of shortest chunks in an example chunk. The position counts those.
      past: For each stored signal that is read there, how many steps before its newest ones.
      is_possible: Whether the timing and the past of `like` give each node the steps that it reads.
      warm_up: The units to run before the first chunk, for signals whose delay is negative.
    """

    def __init__(
        self, inputs: Sequence[Signal], outputs: Sequence[Signal], like: "Schedule | None" = None
    ) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.nodes = graph.upstream([*inputs, *outputs])
        self.signals = [node for node in self.nodes if isinstance(node, Signal)]
        self.constants = [node for node in self.nodes if isinstance(node, Constant)]
        self.units = math.gcd(*(signal.rate for signal in self.signals))
        self.timings: dict[Node, Timing] = {}
        self.is_possible = True
        self._chosen: list[Timing] = []
        self._given = iter(like._chosen if like else ())
        # The example chunks after which a node has the first steps of a signal that it needs.
        self._ready: dict[Node, Fraction] = {}
        self._from_input: set[Node] = set(inputs)
        for node in self.nodes:
            self._time(node)
        self.delays = [
            self._choose(max(self._valid_delay(each), 0), True).delay for each in outputs
        ]
        self.past = self._find_past()
        if like:
            pairs = zip(self._stored(), like._stored(), strict=False)
            kept = {own: like.past[other] for own, other in pairs if other in like.past}
            self.is_possible &= len(like._chosen) == len(self._chosen)
            self.is_possible &= all(steps <= kept.get(own, 0) for own, steps in self.past.items())
            self.past = kept
        self.heads = [each for each in self.nodes if isinstance(each, Edge) and not each.needs_end]
        early = [
            *((each, each) for each in self.past),
            *((each, each.source) for each in self.heads),
        ]
        self.warm_up = max(
            (max(-(self.timings[node].delay // self.rate(of)), 0) for node, of in early), default=0
        )

    def rate(self, signal: Signal) -> int:
        """Returns the signal's steps in one unit."""
        return signal.rate // self.units

    def _stored(self) -> list[Signal]:
        return [signal for signal in self.signals if self.timings[signal].is_stored]

    def _choose(self, delay: int, is_stored: bool) -> Timing:
        self._chosen.append(next(self._given, Timing(delay, is_stored)))
        self.is_possible &= self._chosen[-1].delay >= delay
        return self._chosen[-1]

    def _valid_delay(self, signal: Signal) -> int:
        """Returns the least delay at which no step comes before the first steps that it needs."""
        delay = self.timings[signal].delay
        if signal not in self._ready:
            return delay
        return max(delay, math.ceil(signal.rate * self._ready[signal]) - 1)

    def _time(self, node: Node) -> None:
        sources = [*(source for source, _ in node.reads), *node.values]
        if self._from_input.intersection([*sources, *node.later]):
            self._from_input.add(node)
        if isinstance(node, Edge) and not node.needs_end:
            self.timings[node] = self._choose(self._valid_delay(node.source), True)
            self._ready[node] = Fraction(node.stop + self.timings[node].delay, node.source.rate)
            return
        if waits := [self._ready[each] for each in sources if each in self._ready]:
            self._ready[node] = max(waits)
        if not isinstance(node, Signal):
            return
        # No step may be given out before it is sure to be inside the signal.
        delay = max([-node.extra, *(r.delay(self.timings[each].delay) for each, r in node.reads)])
        self.timings[node] = Timing(0, True) if node.kind is Kind.INPUT else Timing(delay, False)
        if node.kind in (Kind.POINTWISE, Kind.WINDOW) and node in self._from_input:
            valid = self._valid_delay(node)
            # Between padding and its convolution, computing again is better than waiting.
            is_stored = node.kind is Kind.WINDOW or valid == delay
            self.timings[node] = self._choose(valid if is_stored else delay, is_stored)
            if self.timings[node].is_stored:
                self._ready.pop(node, None)

    def _find_past(self) -> dict[Signal, int]:
        earliest: dict[Node, int] = {}

        def read(signal: Signal, start: int) -> None:
            earliest[signal] = min(start, earliest.get(signal, start))

        for output, delay in zip(self.outputs, self.delays, strict=True):
            read(output, -delay)
        for node in reversed(self.nodes):
            if isinstance(node, Edge) and node.needs_end:
                read(node.source, node.source.extra + node.start)
                continue
            for source, reach in node.reads:
                delay, is_stored = self.timings[node]
                read(source, reach.first(-delay if is_stored else earliest[node]))
        past = {each: -self.timings[each].delay - earliest.get(each, 0) for each in self._stored()}
        return {signal: steps for signal, steps in past.items() if steps > 0}

    def receptive_fields(self) -> list[int]:
        """Returns the most consecutive steps of each input that one output step is made from."""
        fields = dict.fromkeys(self.inputs, 0)
        for output in self.outputs:
            phases = np.arange(self.rate(output))
            ranges = {output: (phases, phases + 1)}
            for signal in reversed(self.signals):
                if signal not in ranges:
                    continue
                start, stop = ranges.pop(signal)
                if signal in fields:
                    fields[signal] = max(fields[signal], int((stop - start).max()))
                for source, reach in signal.reads:
                    first, last = reach.first(start), reach.stop(stop)
                    known = ranges.get(source, (first, last))
                    ranges[source] = np.minimum(known[0], first), np.maximum(known[1], last)
        return list(fields.values())

    def least_units(self) -> int:
        """Returns the length below which a signal lacks steps that the function takes from it."""
        needs = [(signal, 0) for signal in self.signals]
        edges = (node for node in self.nodes if isinstance(node, Edge))
        needs += [(each.source, -each.start if each.needs_end else each.stop) for each in edges]
        return max(0, *(-((signal.extra - steps) // self.rate(signal)) for signal, steps in needs))
