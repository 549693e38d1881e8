"""How an implementation would run a spec, and the error for a workspace that is too small."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Plan:
    """What an implementation will do.

    Attributes:
      method: How the products are summed.
      tile: The part of the output computed at once, as (N, *S, C).
      workspace_bytes: An upper bound on the temporary memory that XLA allocates.
      extra_passes: Copies of whole arrays made before or after a kernel.
    """

    method: str
    tile: tuple[int, ...]
    workspace_bytes: int
    extra_passes: tuple[str, ...] = ()


def workspace_error(limit: int, least: int, reason: str) -> ValueError:
    return ValueError(
        f"workspace_limit={limit} cannot be met: {reason}. Pass at least {least} bytes."
    )
