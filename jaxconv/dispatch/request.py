"""`Request`: the implementation that a caller asked for, and the one that it then gets."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxconv.dispatch.implementations import IMPLEMENTATIONS, NORM_IMPLEMENTATIONS
from jaxconv.dispatch.target import current_interpreter, target_for
from jaxconv.spec import checks
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.norm import RmsNormSpec
from jaxconv.spec.target import Interpreter, Target


def _table(spec: ConvSpec | RmsNormSpec) -> Mapping[str, Any]:
    return IMPLEMENTATIONS if isinstance(spec, ConvSpec) else NORM_IMPLEMENTATIONS


@dataclasses.dataclass(frozen=True)
class Request:
    """A primitive's parameter. A name of None is settled when the call is lowered.

    Attributes:
      why_portable: As in `Target`. Lowering fills it in.
    """

    name: str | None = None
    interpreter: Interpreter | None = None
    why_portable: str | None = None

    @property
    def effects(self) -> frozenset[Any]:
        return self.interpreter.effects if self.interpreter else frozenset()

    def settle(
        self, spec: ConvSpec | RmsNormSpec, platform: str, backward: bool = False
    ) -> tuple[str, Target]:
        """Returns the name of the implementation that is to run a call, and where."""
        target = target_for(platform, self.interpreter, self.why_portable)
        willing = (
            name
            for name, entry in reversed(list(_table(spec).items()))
            if entry.why_not_default(spec, target, backward) is None
        )
        return self.name or next(willing), target


def request(requested: Any, table: Mapping[str, Any] = IMPLEMENTATIONS) -> Request:
    """Checks a public function's `implementation` argument."""
    name = None if requested is None else checks.choice("implementation", requested, table)
    return Request(name, current_interpreter.value if name == "pallas" else None)


def supported(spec: ConvSpec | RmsNormSpec, request: Request, platform: str) -> tuple[Any, Target]:
    """Returns the table's entry that is to run a call, and where, or refuses the call."""
    name, target = request.settle(spec, platform)
    entry = _table(spec)[name]
    if reason := entry.why_unsupported(spec, target):
        raise NotImplementedError(f"implementation={name!r} cannot run this call: {reason}.")
    return entry, target
