"""How an implementation would run a spec, and whether that fits the workspace."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Plan:
    """What an implementation will do.

    Attributes:
      method: How the products are summed.
      tile: The part of the output computed at once, as (N, *S, C).
      workspace_bytes: An upper bound on the temporary memory that XLA allocates.
      extra_passes: Copies of whole arrays made before or after the sums.
    """

    method: str
    tile: tuple[int, ...]
    workspace_bytes: int
    extra_passes: tuple[str, ...] = ()

    def within(self, limit: int | None) -> "Plan":
        """Raises ValueError if it needs more than the caller's limit."""
        if limit is None or self.workspace_bytes <= limit:
            return self
        reason = "the smallest tile needs more"
        if self.extra_passes:
            reason = f"the extra passes ({'; '.join(self.extra_passes)}) are not tiled"
        raise ValueError(
            f"workspace_limit={limit} cannot be met: {reason}. Pass at least "
            f"{self.workspace_bytes} bytes."
        )
