"""How an implementation would run a spec, and whether that fits the workspace."""

import dataclasses

ALLOCATION_SLACK = 256  # XLA aligns each buffer, and keeps a few bytes of its own.


@dataclasses.dataclass(frozen=True)
class Cost:
    """The cost model's estimate of a GPU kernel's work. Nothing in it is measured.

    Attributes:
      issued_flops: The tensor cores' work, including the parts of tiles outside the problem.
      fetched_bytes: The bytes requested from L2, including those outside the arrays.
      shared_bytes: The shared memory of one block.
    """

    config: str
    useful_flops: int
    issued_flops: int
    fetched_bytes: int
    shared_bytes: int
    seconds: float

    @property
    def wasted(self) -> float:
        return 1 - self.useful_flops / max(self.issued_flops, 1)

    @property
    def flops_per_byte(self) -> float:
        return self.useful_flops / max(self.fetched_bytes, 1)

    def __str__(self) -> str:
        return (
            f"{self.config}: {self.flops_per_byte:.0f} FLOP per byte fetched, {self.wasted:.1%} "
            f"wasted, {self.shared_bytes // 1024} KiB shared, {self.seconds * 1e3:.3f} ms"
        )


@dataclasses.dataclass(frozen=True)
class Plan:
    """What an implementation will do.

    Attributes:
      method: How the products are summed.
      tile: The part of the output computed at once, as (N, *S, C).
      workspace_bytes: An upper bound on the temporary memory that XLA allocates.
      extra_passes: Copies of whole arrays made before or after the sums.
      cost: For a GPU kernel, the cost model's estimate.
      arithmetic: The types that the products and sums are computed in.
    """

    method: str
    tile: tuple[int, ...]
    workspace_bytes: int
    extra_passes: tuple[str, ...] = ()
    cost: Cost | None = None
    arithmetic: str = ""

    def within(self, limit: int | None) -> "Plan":
        """Returns this plan, or raises ValueError if it needs more workspace than `limit`."""
        if limit is None or self.workspace_bytes <= limit:
            return self
        reason = "the smallest tile needs more"
        if self.extra_passes:
            reason = f"the extra passes ({'; '.join(self.extra_passes)}) are not tiled"
        raise ValueError(
            f"workspace_limit={limit} cannot be met: {reason}. Pass at least "
            f"{self.workspace_bytes} bytes."
        )
