"""Reads which convolutions and matrix products a program asks of a GPU's or TPU's libraries."""

import dataclasses
import re

_INSTRUCTION = re.compile(
    r"^\s*(?:ROOT )?(?P<name>%?[\w.-]+) = \(?(?P<type>\w+)\[(?P<shape>[\d,]*)\].*? "
    r"(?P<opcode>[\w-]+)\((?P<operands>[^)]*)\)(?P<rest>.*)$",
    re.MULTILINE,
)


@dataclasses.dataclass(frozen=True, order=True)
class LibraryCall:
    """One convolution or matrix product in HLO.

    Attributes:
      kind: cuDNN's name for it, such as "convBackwardFilter"; or "dot"; or "convolution" if no
        library has been chosen yet.
      operand_types, result_type: HLO's names, such as "bf16".
      precision: "highest" turns a GPU's tensor cores off.
      window: The kernel's sizes.
    """

    kind: str
    operand_types: tuple[str, ...]
    result_type: str
    precision: str
    window: tuple[int, ...]

    def __str__(self) -> str:
        precision = "" if self.precision == "default" else f" at {self.precision}"
        return f"{self.kind} of {' by '.join(self.operand_types)}{precision}"


def in_hlo(text: str) -> list[LibraryCall]:
    """Returns the calls in the text of an HLO module, lowered or compiled, sorted."""
    instructions = list(_INSTRUCTION.finditer(text))
    types = {each["name"]: each["type"] for each in instructions}
    calls = []
    for each in instructions:
        rest = re.sub(r"metadata=\{[^}]*\}", "", each["rest"])
        if each["opcode"] in ("dot", "convolution"):
            kind = each["opcode"]
        elif library := re.search(r'custom_call_target="__(?:cudnn\$(\w+)|cublas)', rest):
            kind = library[1] or "dot"
        else:
            continue
        operands = tuple(types[name.split()[-1]] for name in each["operands"].split(", ")[:2])
        precisions = re.search(r"operand_precision\W+(highest|high)", rest, re.IGNORECASE)
        sizes = re.search(r"window=\{size=([\dx]+)", rest)
        precision = precisions[1].lower() if precisions else "default"
        window = tuple(map(int, sizes[1].split("x"))) if sizes else ()
        calls.append(LibraryCall(kind, operands, each["type"], precision, window))
    return sorted(calls)
