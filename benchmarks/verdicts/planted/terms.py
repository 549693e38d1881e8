"""Faults that leave terms out of a sum, or count them twice."""

import functools

import numpy as np

from benchmarks.verdicts.kernel import PADDING, Tile
from benchmarks.verdicts.planted.fault import Fault


class DropsTerms(Fault):
    """Leaves the `lost` terms out of the `affected` outputs."""

    CAUSES = ("dropped block",)

    def affected(self) -> np.ndarray:
        return np.ones(self.shape, bool)

    def choose_terms(self) -> np.ndarray:
        """Returns a mask of the terms to lose, in the order of the sum."""
        raise NotImplementedError

    @functools.cached_property
    def lost(self) -> np.ndarray:
        return self.choose_terms()

    def block_sums(self, tile: Tile) -> np.ndarray:
        patches, filters = self.operands(tile)
        kept = np.pad(~self.lost, (0, -len(self.lost) % self.layer.block))
        wrong = self.multiply(patches, filters * kept.reshape(self.blocks, 1, -1))
        affected = self.affected()[tile]
        if affected.all():
            return wrong
        return np.where(affected, wrong, self.multiply(patches, filters))

    def taps_and_channels(self) -> np.ndarray:
        """Returns the tap and the input channel of each term."""
        return self.in_order(np.indices((self.layer.kernel**2, self.layer.group_channels)))

    def block_of_each_term(self) -> np.ndarray:
        return np.arange(self.layer.terms) // self.layer.block

    def is_read(self) -> np.ndarray:
        """Returns a mask of the terms that are not padding in some affected output."""
        addresses = self.addresses(slice(0, self.shape[0]))[self.affected().any(axis=1)]
        return (addresses != PADDING).any(axis=0)[self.taps_and_channels()[0]]

    def choose(self, labels: np.ndarray) -> np.ndarray:
        """Returns a mask of the terms that share the label of a random term that is read."""
        return labels == self.rng.choice(labels[self.is_read()])

    def causes(self) -> set[str]:
        """Adds the names for terms that happen to be one whole tap, or the end of the sum."""
        causes, is_read = super().causes(), self.is_read()
        lost, (taps, channels) = self.lost[is_read], self.taps_and_channels()[:, is_read]
        if lost.any() and np.array_equal(lost, taps == taps[lost][0]):
            causes.add("dropped tap")
        for order in (np.lexsort((taps, channels)), np.lexsort((channels, taps))):
            if lost[order][lost[order].argmax() :].all():
                causes.add("dropped tail")
        return causes


class LastBlockDropped(DropsTerms):
    """The main loop ends one step early."""

    CAUSES = ("dropped tail",)

    def choose_terms(self) -> np.ndarray:
        return self.block_of_each_term() == self.blocks - 1


class LastTermDropped(DropsTerms):
    """The mask for the end of the sum is off by one."""

    CAUSES = ("dropped tail",)

    def choose_terms(self) -> np.ndarray:
        return np.arange(self.layer.terms) == self.layer.terms - 1


class TapDropped(DropsTerms):
    """The loop over taps skips one."""

    CAUSES = ("dropped tap",)

    def choose_terms(self) -> np.ndarray:
        return self.choose(self.taps_and_channels()[0])


class TapDroppedAtOnePosition(TapDropped):
    """One position takes a pixel for padding."""

    def affected(self) -> np.ndarray:
        return self.mask(self.element[:1])


class ChannelDropped(DropsTerms):
    """One input channel is never loaded."""

    def choose_terms(self) -> np.ndarray:
        return self.choose(self.taps_and_channels()[1])


class BlockDroppedInOneTile(DropsTerms):
    """One thread block skips a stage of its pipeline."""

    def affected(self) -> np.ndarray:
        return self.mask(self.tile)

    def choose_terms(self) -> np.ndarray:
        return self.choose(self.block_of_each_term())


class OneProductDropped(DropsTerms):
    """One element lacks one product."""

    def affected(self) -> np.ndarray:
        return self.mask(self.element)

    def choose_terms(self) -> np.ndarray:
        return self.choose(np.arange(self.layer.terms))


class SplitDropped(DropsTerms):
    """The reduction misses one split."""

    def choose_terms(self) -> np.ndarray:
        ends = [split.stop for split in self.splits()]
        return self.choose(np.searchsorted(ends, self.block_of_each_term(), side="right"))


class OneAtomicLost(SplitDropped):
    """Two splits add to one element at once, and one overwrites the other."""

    def affected(self) -> np.ndarray:
        return self.mask(self.element)


class SplitsOverlap(Fault):
    """Each split also takes the first block of the next."""

    CAUSES = ("repeated block",)

    def splits(self) -> list[slice]:
        return [slice(split.start, split.stop + 1) for split in super().splits()]


class BlockRepeatedInOneTile(Fault):
    """One thread block multiplies a stage of its pipeline twice."""

    CAUSES = ("repeated block",)

    def block_sums(self, tile: Tile) -> np.ndarray:
        sums = super().block_sums(tile)
        if tile == self.tile:
            sums[self.rng.integers(self.blocks)] *= 2
        return sums


FAULTS = (
    LastBlockDropped,
    LastTermDropped,
    TapDropped,
    TapDroppedAtOnePosition,
    ChannelDropped,
    BlockDroppedInOneTile,
    OneProductDropped,
    SplitDropped,
    OneAtomicLost,
    SplitsOverlap,
    BlockRepeatedInOneTile,
)
