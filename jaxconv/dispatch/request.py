"""`Request`: the implementation that a caller asked for, and the one that it then gets."""

import dataclasses
from collections.abc import Mapping

from jaxconv.dispatch.implementations import IMPLEMENTATIONS, NORM_IMPLEMENTATIONS, Row
from jaxconv.dispatch.target import current_interpreter, target_for
from jaxconv.spec import checks
from jaxconv.spec.contract import ContractSpec
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.target import Interpreter, Target
from jaxconv.sums.summer import KernelFor


@dataclasses.dataclass(frozen=True)
class Request:
    """A parameter of the primitives. A name of None is resolved when the call is lowered.

    Attributes:
      why_portable: As in `Target`. Lowering fills it in.
      layer: The differentiated convolution that this is a part of. Its tuning record decides.
    """

    name: str | None = None
    interpreter: Interpreter | None = None
    why_portable: str | None = None
    layer: ConvSpec | None = None

    @classmethod
    def parse(cls, implementation: object, table: Mapping[str, Row]) -> "Request":
        """Returns the request for a public function's `implementation` argument."""
        if implementation is None:
            return cls()
        name = checks.choice("implementation", implementation, table)
        return cls(name, current_interpreter.value if table[name].uses_interpreter else None)

    def as_part_of(self, layer: ConvSpec) -> "Request":
        is_tuned = self.name in (None, "pallas") and not layer.is_transposed
        return dataclasses.replace(self, layer=layer) if is_tuned and not self.layer else self

    @property
    def effects(self) -> frozenset[object]:
        return self.interpreter.effects if self.interpreter else frozenset()

    @property
    def takes_groups(self) -> bool:
        return self.name is None or IMPLEMENTATIONS[self.name].takes_groups

    @property
    def for_norm(self) -> "Request":
        """The request for a norm that is differentiated: the one named if it has a norm."""
        is_own = self.name in NORM_IMPLEMENTATIONS or (self.name is None and self.layer)
        return self if is_own else dataclasses.replace(self, name="xla")

    @property
    def has_norm_backward(self) -> bool:
        """Whether `for_norm` has its own backward pass."""
        return NORM_IMPLEMENTATIONS[self.for_norm.name or "xla"].backward is not None

    @property
    def names_a_kernel(self) -> bool:
        """Whether it asks for a kernel, which pure JAX may not stand in for."""
        return self.name not in (None, "reference", "im2col", "xla")

    def contraction_kernel(self, spec: ContractSpec, platform: str) -> KernelFor:
        """Returns a back end's kernel for a contraction's sums, or None to use pure JAX."""
        target = target_for(platform, self.interpreter, self.why_portable)
        rows = (row for name, row in IMPLEMENTATIONS.items() if self.name in (None, name))
        return next((r.portable_kernel for r in rows if r.takes_contraction(spec, target)), None)

    def resolve[Spec](
        self, table: Mapping[str, Row[Spec]], spec: Spec, platform: str, backward: bool = False
    ) -> tuple[str, Target]:
        """Returns the name of the implementation that is to run a call, and its target."""
        target = target_for(platform, self.interpreter, self.why_portable, self.layer)
        defaults = (
            name
            for name, row in reversed(list(table.items()))
            if row.why_not_default(spec, target, backward) is None
        )
        return self.name or next(defaults), target


def supported[R: Row](
    table: Mapping[str, R], spec: object, request: Request, platform: str
) -> tuple[R, Target]:
    """Returns the row that is to run a call, and its target. Raises if it cannot run the call."""
    name, target = request.resolve(table, spec, platform)
    if reason := table[name].why_unsupported(spec, target):
        raise NotImplementedError(f"implementation={name!r} cannot run this call: {reason}.")
    return table[name], target
