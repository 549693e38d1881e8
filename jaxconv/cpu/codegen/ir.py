"""A small typed layer over LLVM's textual IR.

Arithmetic on a `Value` emits an instruction, and arithmetic on Python numbers is done at once, so
one piece of generator code serves sizes that are known now and sizes that are known at run time.
Every index is a signed 64-bit integer.
"""

import contextlib
import dataclasses
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

type Element = Literal["i1", "i8", "i16", "i32", "i64", "half", "bfloat", "float", "double", "ptr"]
type Int = Value | int
type Operand = Value | int | float

_BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "half": 16, "float": 32}
_BITS |= {"double": 64, "ptr": 64}


@dataclasses.dataclass(frozen=True)
class Type:
    """A scalar, or a vector if it has more than one lane."""

    element: Element
    lanes: int = 1

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    @property
    def is_float(self) -> bool:
        return self.element in ("half", "float", "double")

    @property
    def bits(self) -> int:
        """The width of one lane."""
        return _BITS[self.element]

    @property
    def suffix(self) -> str:
        """The type as it is spelled in an overloaded intrinsic's name."""
        scalar = f"f{self.bits}" if self.is_float else self.element
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"

    def of(self, element: Element) -> "Type":
        return Type(element, self.lanes)


INDEX, FLAG, ADDRESS = Type("i64"), Type("i1"), Type("ptr")


def _operator(integer: str, floating: str = "", reflected: bool = False) -> Callable[..., "Value"]:
    def method(self: "Value", other: Operand) -> "Value":
        return self.binary(floating if self.type.is_float else integer, other, reflected)

    return method


def _comparison(integer: str, floating: str) -> Callable[..., "Value"]:
    return lambda self, other: self.compare(floating if self.type.is_float else integer, other)


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A register or a constant. `//` and `%` truncate, and floating-point steps never fuse."""

    function: "Function"
    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is known only at run time; use Function.when or select.")

    def binary(self, instruction: str, other: Operand, reflected: bool = False) -> "Value":
        pair = [self, self.function.typed(other, self.type)]
        left, right = reversed(pair) if reflected else pair
        return self.function.emit(self.type, f"{instruction} {left}, {right.name}")

    def compare(self, predicate: str, other: Operand) -> "Value":
        instruction = "fcmp" if self.type.is_float else "icmp"
        right = self.function.typed(other, self.type)
        return self.function.emit(
            self.type.of("i1"), f"{instruction} {predicate} {self}, {right.name}"
        )

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", reflected=True)
    __floordiv__, __mod__ = _operator("sdiv"), _operator("srem")
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__, __lshift__, __rshift__ = _operator("xor"), _operator("shl"), _operator("lshr")
    __lt__, __le__ = _comparison("slt", "olt"), _comparison("sle", "ole")
    __gt__, __ge__ = _comparison("sgt", "ogt"), _comparison("sge", "oge")
    equals, differs = _comparison("eq", "oeq"), _comparison("ne", "une")

    def cast(self, instruction: str, to: Type | Element) -> "Value":
        result = to if isinstance(to, Type) else self.type.of(to)
        return self.function.emit(result, f"{instruction} {self} to {result}")

    def intrinsic(self, name: str, *others: Operand) -> "Value":
        """Calls an elementwise intrinsic, such as "fma", whose arguments all have this type."""
        arguments = [self, *(self.function.typed(each, self.type) for each in others)]
        return self.function.call(f"llvm.{name}.{self.type.suffix}", self.type, *arguments)

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """Picks lanes from this vector followed by `other`."""
        picks = self.function.vector("i32", lanes)
        second = self if other is None else other
        result = Type(self.type.element, len(lanes))
        return self.function.emit(result, f"shufflevector {self}, {second}, {picks}")

    def broadcast(self, lanes: int) -> "Value":
        if lanes == 1:
            return self
        vector = Type(self.type.element, lanes)
        first = self.function.emit(vector, f"insertelement {vector} poison, {self}, i32 0")
        return first.shuffle([0] * lanes)

    def lane_sum(self) -> "Value":
        """Returns the sum of a power of two of lanes, added by halves."""
        vector = self
        while (half := vector.type.lanes // 2) > 1:
            vector = vector.shuffle(range(half)) + vector.shuffle(range(half, 2 * half))
        return vector.lane(0) + vector.lane(1)

    def lane(self, index: int) -> "Value":
        return self.function.emit(Type(self.type.element), f"extractelement {self}, i32 {index}")


def select(condition: Value | bool, if_true: Operand, if_false: Operand) -> Value:
    """Returns one of two operands. If both are Python numbers, they are taken as indices."""
    typed = [each for each in (if_true, if_false, condition) if isinstance(each, Value)]
    function, result = typed[0].function, INDEX if typed[0] is condition else typed[0].type
    flag = condition if isinstance(condition, Value) else function.typed(condition, FLAG)
    choices = ", ".join(str(function.typed(each, result)) for each in (if_true, if_false))
    return function.emit(result, f"select {flag}, {choices}")


def minimum(a: Int, b: Int) -> Int:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else select(a < b, a, b)


def maximum(a: Int, b: Int) -> Int:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else select(a > b, a, b)


def dot(indices: Sequence[Int], strides: Sequence[int]) -> Int:
    total: Int = 0
    for index, stride in zip(indices, strides, strict=True):
        total = total + index * stride
    return total


def unravel(index: Int, counts: Sequence[int]) -> list[Int]:
    """Returns the row-major coordinates of a flat index."""
    coordinates: list[Int] = []
    for count in reversed(counts):
        coordinates.insert(0, 0 if count == 1 else index % count)
        index = index // count
    return coordinates


@dataclasses.dataclass(frozen=True)
class Pointer:
    """An address with the type of what is there. Adding to it counts elements."""

    address: Value
    element: Element

    def __add__(self, offset: Int) -> "Pointer":
        if isinstance(offset, int) and offset == 0:
            return self
        function = self.address.function
        text = f"getelementptr {self.element}, {self.address}, {function.typed(offset, INDEX)}"
        return Pointer(function.emit(ADDRESS, text), self.element)

    def to(self, element: Element) -> "Pointer":
        return Pointer(self.address, element)

    def load(self, lanes: int = 1, count: Int | None = None) -> Value:
        """Reads a vector. Lanes from `count` on are zero, and their memory is not touched."""
        function, result = self.address.function, Type(self.element, lanes)
        if (mask := function.first_lanes(lanes, count)) is None:
            return function.emit(result, f"load {result}, {self.address}, align 1")
        name, zero = f"llvm.masked.load.{result.suffix}.p0", function.typed(0, result)
        return function.call(name, result, self.address, function.alignment, mask, zero)

    def gather(self, stride: int, lanes: int, count: Int | None = None) -> Value:
        """Reads a vector as `load` does, from elements that lie `stride` apart."""
        function, result = self.address.function, Type(self.element, lanes)
        vector = function.typed(0, result)
        last = lanes - 1 if count is None else count - 1
        for lane in range(min(lanes, count) if isinstance(count, int) else lanes):
            scalar = (self + minimum(lane, last) * stride).load()
            vector = function.emit(result, f"insertelement {vector}, {scalar}, i32 {lane}")
        mask = function.first_lanes(lanes, count)
        return vector if mask is None else select(mask, vector, 0)

    def store(self, value: Operand, count: Int | None = None) -> None:
        """Writes a value, or only its first `count` lanes."""
        function = self.address.function
        # LLVM 22 writes four bytes for one masked lane of an int32 that is cut to a byte.
        if isinstance(count, int) and count == 1 and isinstance(value, Value):
            value = value.lane(0) if value.type.lanes > 1 else value
        lanes = value.type.lanes if isinstance(value, Value) else 1
        value = function.typed(value, Type(self.element, lanes))
        if (mask := function.first_lanes(lanes, count)) is None:
            function.lines.append(f"store {value}, {self.address}, align 1")
        else:
            name = f"llvm.masked.store.{value.type.suffix}.p0"
            function.run(name, value, self.address, function.alignment, mask)

    def atomic_add(self, amount: Int) -> Value:
        """Adds to a 64-bit integer, and returns its previous value."""
        function = self.address.function
        text = f"atomicrmw add {self.address}, {function.typed(amount, INDEX)} acq_rel"
        return function.emit(INDEX, text)

    def atomic_load(self) -> Value:
        text = f"load atomic i64, {self.address} acquire, align 8"
        return self.address.function.emit(INDEX, text)

    def copy_from(self, source: "Pointer", count: Int) -> None:
        """Copies `count` elements here. The two ranges may overlap."""
        function, size = self.address.function, count * (_BITS[self.element] // 8)
        volatile = function.typed(0, FLAG)
        function.run("llvm.memmove.p0.p0.i64", self.address, source.address, size, volatile)

    def clear(self, count: Int, byte: Int = 0) -> None:
        """Sets every byte of `count` elements, by default to zero."""
        function = self.address.function
        fill, volatile = function.typed(byte, Type("i8")), function.typed(0, FLAG)
        size = count * (_BITS[self.element] // 8)
        function.run("llvm.memset.p0.i64", self.address, fill, size, volatile)


@dataclasses.dataclass(frozen=True)
class Variable:
    """A value that loops and branches may change. LLVM keeps it in a register."""

    place: Pointer
    type: Type

    def get(self) -> Value:
        return self.place.load(self.type.lanes)

    def set(self, value: Operand) -> None:
        self.place.store(self.place.address.function.typed(value, self.type))


class Function:
    """A function that is being written. `Module.function` makes one."""

    def __init__(self, module: "Module", parameters: Sequence[Type]) -> None:
        self.module = module
        self.arguments = [Value(self, each, f"%a{i}") for i, each in enumerate(parameters)]
        self.alignment = self.typed(1, Type("i32"))
        self.allocations: list[str] = []
        self.lines: list[str] = []
        self._numbers = itertools.count()

    def emit(self, result: Type, instruction: str) -> Value:
        value = Value(self, result, f"%v{next(self._numbers)}")
        self.lines.append(f"{value.name} = {instruction}")
        return value

    def typed(self, operand: Operand, wanted: Type) -> Value:
        """Returns a number as a constant in every lane, or checks the type of a value."""
        if isinstance(operand, Value):
            if operand.type != wanted:
                raise TypeError(f"{operand} has the wrong type; {wanted} is needed.")
            return operand
        if operand == 0:
            return Value(self, wanted, "zeroinitializer")
        return self.vector(wanted.element, [operand] * wanted.lanes)

    def vector(self, element: Element, numbers: Sequence[int | float]) -> Value:
        def spelled(number: int | float) -> str:
            if element == "double":
                return f"0x{struct.pack('>d', number).hex()}"
            if element != "float":
                return str(int(number))
            (single,) = struct.unpack("f", struct.pack("f", number))
            return f"0x{struct.pack('>d', single).hex()}"

        lanes = ", ".join(f"{element} {spelled(each)}" for each in numbers)
        name = spelled(numbers[0]) if len(numbers) == 1 else f"<{lanes}>"
        return Value(self, Type(element, len(numbers)), name)

    def first_lanes(self, lanes: int, count: Int | None) -> Value | None:
        """Returns the mask of the first `count` lanes, or None if that is known to be all."""
        if count is None or (isinstance(count, int) and count >= lanes):
            return None
        if isinstance(count, int):
            return self.vector("i1", [lane < count for lane in range(lanes)])
        return self.vector("i32", range(lanes)) < count.cast("trunc", "i32").broadcast(lanes)

    def _call(self, callee: str | Value, result: str, arguments: Sequence[Int]) -> str:
        values = [
            each if isinstance(each, Value) else self.typed(each, INDEX) for each in arguments
        ]
        if isinstance(callee, str):
            types = ", ".join(str(each.type) for each in values)
            self.module.declarations[callee] = f"declare {result} @{callee}({types})"
        name = f"@{callee}" if isinstance(callee, str) else callee.name
        return f"call {result} {name}({', '.join(map(str, values))})"

    def call(self, callee: str | Value, result: Type, *arguments: Int) -> Value:
        """Calls a function, given by name or by address, and returns its result."""
        return self.emit(result, self._call(callee, str(result), arguments))

    def run(self, callee: str | Value, *arguments: Int) -> None:
        """Calls a function that returns nothing."""
        self.lines.append(self._call(callee, "void", arguments))

    def address_of(self, name: str) -> Value:
        return Value(self, ADDRESS, f"@{name}")

    def stack(self, element: Element, count: int) -> Pointer:
        address = Value(self, ADDRESS, f"%v{next(self._numbers)}")
        self.allocations.append(f"{address.name} = alloca [{count} x {element}], align 64")
        return Pointer(address, element)

    def variable(self, initial: Operand, type: Type = INDEX) -> Variable:
        address = Value(self, ADDRESS, f"%v{next(self._numbers)}")
        self.allocations.append(f"{address.name} = alloca {type}")
        variable = Variable(Pointer(address, type.element), type)
        variable.set(initial)
        return variable

    def table(self, numbers: Sequence[int]) -> Pointer:
        """Returns the address of constant 64-bit integers."""
        name, entries = f"table{len(self.module.tables)}", ", ".join(f"i64 {n}" for n in numbers)
        self.module.tables.append(f"@{name} = private constant [{len(numbers)} x i64] [{entries}]")
        return Pointer(self.address_of(name), "i64")

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _jump(self, to: str, then: str) -> None:
        self.lines += [f"br label %{to}", f"{then}:"]

    def _branch(self, condition: Value | bool, otherwise: str) -> None:
        body = self._label()
        flag = self.typed(condition, FLAG)
        self.lines += [f"br {flag}, label %{body}, label %{otherwise}", f"{body}:"]

    @contextlib.contextmanager
    def when(self, condition: Value | bool) -> Iterator[None]:
        after = self._label()
        self._branch(condition, after)
        yield
        self._jump(after, after)

    def cases(self, condition: Value | bool) -> Iterator[bool]:
        """Emits an if and its else. Yields True and then False, or only the one that is known."""
        if isinstance(condition, bool):
            yield condition
            return
        otherwise, after = self._label(), self._label()
        self._branch(condition, otherwise)
        yield True
        self._jump(after, otherwise)
        yield False
        self._jump(after, after)

    @contextlib.contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, after = self._label(), self._label()
        self._jump(test, test)
        self._branch(condition(), after)
        yield
        self._jump(test, after)

    def range(self, stop: Int, *, start: Int = 0, step: int = 1) -> Iterator[Int]:
        """Emits a run-time loop. The body of the Python `for` runs once, to generate its code."""
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
            yield from range(start, stop, step)
            return
        counter = self.variable(start)
        with self.repeat_while(lambda: counter.get() < stop):
            yield (index := counter.get())
            counter.set(index + step)

    def grid(self, counts: Sequence[Int]) -> Iterator[tuple[Int, ...]]:
        """Emits nested loops, with the last innermost."""
        if not counts:
            yield ()
            return
        for index in self.range(counts[0]):
            for rest in self.grid(counts[1:]):
                yield (index, *rest)


class Module:
    """Functions and constants that are compiled together. `str` gives the IR."""

    def __init__(self) -> None:
        self.definitions: dict[str, str] = {}
        self.declarations: dict[str, str] = {}
        self.tables: list[str] = []

    @contextlib.contextmanager
    def function(self, name: str, *parameters: Type) -> Iterator[Function]:
        """Defines a function. It returns a null pointer, which is how an FFI handler succeeds."""
        function = Function(self, parameters)
        yield function
        header = f"define ptr @{name}({', '.join(map(str, function.arguments))}) #0 {{"
        body = [*function.allocations, *function.lines, "ret ptr null"]
        self.definitions[name] = "\n".join([header, *body, "}"])

    def __str__(self) -> str:
        outside = (text for name, text in self.declarations.items() if name not in self.definitions)
        # Without the width, LLVM would split 512-bit vectors on some CPUs that have them.
        attributes = 'attributes #0 = { noinline nounwind "min-legal-vector-width"="512" }'
        return "\n".join([*self.tables, *outside, *self.definitions.values(), attributes])
