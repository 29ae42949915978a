"""Adds the checks to a kernel's IR.

This happens before any optimisation, so that every access in the source is checked and counted, and
is known by its line.
"""

import itertools
import re
from dataclasses import dataclass

from . import llvm
from .errors import CannotEmulate
from .flow import Pointers, Positions, loops, reachable
from .llvm import NAME, Function, Instruction, leading_type, operands, size_of
from .source import USER_PARTS

# As in native/interface.h and native/runtime/launch.h.
_ADDRESS_TAG, _BUFFER_SHIFT, _OFFSET_BIAS = 1 << 62, 48, 1 << 47
_MOST_BUFFERS, _MOST_SITES = 256, 1 << 16

_THREADGROUP_VARIABLE = re.compile(rf"(@{NAME}) = .*?addrspace\(3\) global (.*)")
_SYMBOL_USE = re.compile(rf"(?<= )@{NAME}")
_DECLARATIONS = {
    "emu_site": "@emu_site = external global i32",
    "emu_position": "@emu_position = external global i64",
    "emu_load": "declare ptr @emu_load(i64, i64, i64, i1 zeroext)",
    "emu_store": "declare void @emu_store(i64, ptr, i64, i64)",
    "emu_fill": "declare void @emu_fill(i64, i32, i64)",
    "emu_wait_iteration": "declare void @emu_wait_iteration()",
}
# Probes make a frame that is too large hit the guard page, and not another thread's stack.
_ATTRIBUTES = 'nounwind "probe-stack"="inline-asm"'


@dataclass(frozen=True)
class Site:
    part: str
    line: int
    array: str = ""
    """The name of the thread's own array that is indexed here."""


@dataclass(frozen=True)
class Instrumented:
    llvm_ir: str
    sites: list[Site]
    threadgroup_variables: list[str]
    """Their sizes are in the library's `emu_threadgroup_sizes`."""


def _source_name(symbol: str) -> str:
    """The last name in a mangled symbol."""
    for match in re.finditer(r"(?=(\d+)([A-Za-z_]\w*?)(?:_\d|__\d+_)?$)", symbol):
        if int(match[1]) == len(match[2]):
            return match[2]
    return symbol.lstrip("@")


def _alignment(operand: str) -> str:
    found = re.search(r"\balign (\d+)", operand)
    return f"i64 {found[1] if found else 1}"


def _is_only_an_address(element: str, following: list[Instruction]) -> bool:
    """Whether it is next compared, subtracted or passed as a pointer. A reference has `align`."""
    use = re.compile(rf"{re.escape(element)}(?![-\w.$])")
    user = next((each for each in following if use.search(each.text)), None)
    if user is None:
        return False
    return user.opcode in ("icmp", "ptrtoint") or f"ptr {element}" in user.arguments


class _Rewriter:
    """Rewrites one function."""

    def __init__(
        self,
        module: llvm.Module,
        function: Function,
        pointers: Pointers,
        positions: Positions,
        sites: dict[Site, int],
    ) -> None:
        self._module = module
        self._function = function
        self._pointers = pointers
        self._offsets = positions.offsets(function)
        self._loops = loops(function)
        self._sites = sites
        self._made = {instruction.result: instruction for instruction in function.body}
        self._names = (f"%emu.{number}" for number in itertools.count())
        self._temporaries: list[str] = []
        self._lines: list[str] = []

    def rewrite(self) -> list[str]:
        for index, instruction in enumerate(self._function.body):
            if index in self._loops:
                self._end_iteration(index, instruction)
            elif index in self._offsets:
                self._mark(instruction)
                self._wait(instruction.text, self._offsets[index])
            else:
                self._lines.append(self._checked(instruction))
        entry, *rest = self._lines
        return [self._function.definition, entry, *self._temporaries, *rest, "}"]

    def _checked(self, instruction: Instruction) -> str:
        """Emits the checks that go before an instruction, and returns what replaces it."""
        match instruction.opcode:
            case "load":
                return self._load(instruction)
            case "store":
                return self._store(instruction)
            case "call":
                return self._call(instruction)
            case "getelementptr":
                self._check_index(instruction)
            case "sdiv" | "udiv" | "srem" | "urem":
                self._check_divisor(instruction)
            case "shl" | "lshr" | "ashr":
                return self._shift(instruction)
        return instruction.text

    def _emit(self, operation: str) -> str:
        name = next(self._names)
        self._lines.append(f"{name} = {operation}")
        return name

    def _mark(self, instruction: Instruction, array: str = "") -> None:
        # In library code the mark stays on the line that called it.
        if instruction.file in USER_PARTS and instruction.line:
            site = Site(instruction.file, instruction.line, array)
            number = self._sites.setdefault(site, len(self._sites))
            self._lines.append(f"store i32 {number}, ptr @emu_site")

    def _shared(self, pointer: str) -> bool:
        return self._pointers.needs_check(self._function, pointer)

    def _address(self, pointer: str) -> str:
        bare = re.sub(r" align \d+", "", pointer)
        return f"i64 {self._emit(f'ptrtoint {bare} to i64')}"

    def _readable(self, pointer: str, size: str, alignment: str, padding: bool = False) -> str:
        arguments = [self._address(pointer), size, alignment, f"i1 zeroext {int(padding)}"]
        call = f"call ptr @emu_load({', '.join(arguments)})"
        return f"ptr {self._emit(call)}"

    def _load(self, instruction: Instruction) -> str:
        type_, pointer, alignment = operands(instruction.rest)
        if not self._shared(pointer):
            return instruction.text
        self._mark(instruction)
        real = self._readable(pointer, size_of(type_), _alignment(alignment))
        return f"{instruction.result} = load {type_}, {real}, align 1"

    def _store(self, instruction: Instruction) -> str:
        value, pointer, alignment = operands(instruction.rest)
        if not self._shared(pointer):
            return instruction.text
        self._mark(instruction)
        type_, temporary = leading_type(value), next(self._names)
        self._temporaries.append(f"{temporary} = alloca {type_}")
        self._lines.append(f"store {value}, ptr {temporary}")
        arguments = [self._address(pointer), f"ptr {temporary}", size_of(type_)]
        return f"call void @emu_store({', '.join(arguments)}, {_alignment(alignment)})"

    def _call(self, instruction: Instruction) -> str:
        if instruction.callee == "llvm.trap" or not instruction.callee.startswith("llvm."):
            self._mark(instruction)
        if not instruction.callee.startswith(("llvm.memcpy", "llvm.memmove", "llvm.memset")):
            return instruction.text
        to, source, size, _ = instruction.arguments
        fills = instruction.callee.startswith("llvm.memset")
        if not self._shared(to) and (fills or not self._shared(source)):
            return instruction.text
        self._mark(instruction)
        if fills:
            byte = self._emit(f"zext {source} to i32")
            return f"call void @emu_fill({self._address(to)}, i32 {byte}, {size})"
        if self._shared(source):
            padding = self._may_have_padding(to) or self._may_have_padding(source)
            source = self._readable(source, size, _alignment(source), padding)
        if self._shared(to):
            return f"call void @emu_store({self._address(to)}, {source}, {size}, {_alignment(to)})"
        return f"call void @{instruction.callee}({to}, {source}, {size}, i1 false)"

    def _may_have_padding(self, pointer: str) -> bool:
        made = self._made.get(pointer.rpartition(" ")[2])
        if made and made.opcode == "addrspacecast":
            return self._may_have_padding(made.rest.removesuffix(" to ptr"))
        if made is None or made.opcode not in ("alloca", "getelementptr"):
            return False
        return len(self._module.scalar_types(operands(made.rest)[0])) > 1

    def _check_index(self, instruction: Instruction) -> None:
        """Checks an index into a thread's own array, or a constant one."""
        type_, base, *indices = operands(instruction.rest)
        length = re.match(r"\[(\d+) x ", type_)
        if not length or len(indices) != 2 or instruction.file not in USER_PARTS:
            return
        if "addrspace(4) @" not in base and self._shared(base):
            return
        element, index = instruction.result, indices[1]
        following = self._function.body[self._function.body.index(instruction) + 1 :]
        kept = following[0].text.startswith(f"store ptr {element},")
        if kept or element.startswith("%arraydecay"):
            return  # It becomes a pointer, and those are not followed.
        self._mark(instruction, self._array_name(base))
        if _is_only_an_address(element, following):  # Which may be one past the end.
            at_end = self._emit(f"icmp eq {index}, {length[1]}")
            index = f"i64 {self._emit(f'select i1 {at_end}, i64 0, {index}')}"
        self._lines.append(f"call void @emu_check_index({index}, i64 {length[1]})")

    def _array_name(self, base: str) -> str:
        name = base.rpartition(" ")[2]
        while name.startswith("%arrayidx"):
            name = operands(self._made[name].rest)[1].rpartition(" ")[2]
        if name.startswith("@"):
            return _source_name(name)
        return "" if name[1:].isdigit() else name[1:]

    def _check_divisor(self, instruction: Instruction) -> None:
        dividend, divisor = operands(instruction.rest)
        if re.fullmatch(r"-?[1-9]\d*", divisor):
            return
        self._mark(instruction)
        zero = self._emit(f"icmp eq {leading_type(dividend)} {divisor}, 0")
        self._lines.append(f"call void @emu_check_divisor(i1 zeroext {zero})")

    def _shift(self, instruction: Instruction) -> str:
        """Metal shifts by the low bits of the count, where C++ leaves a large count undefined."""
        value, count = operands(instruction.rest)
        type_ = leading_type(value)
        masked = self._emit(f"and {type_} {count}, {int(type_[1:]) - 1}")
        return f"{instruction.result} = {instruction.opcode} {value}, {masked}"

    def _end_iteration(self, index: int, branch: Instruction) -> None:
        if branch.file in USER_PARTS:
            self._mark(branch)
            self._lines.append("call void @emu_check_fuel()")
        if index in self._offsets:
            self._wait("call void @emu_wait_iteration()", self._offsets[index])
        self._lines.append(branch.text)

    def _wait(self, call: str, offset: int) -> None:
        if not offset:
            self._lines.append(call)
            return
        before = self._emit("load i64, ptr @emu_position")
        self._lines.append(
            f"store i64 {self._emit(f'add i64 {before}, {offset}')}, ptr @emu_position"
        )
        self._lines += [call, f"store i64 {before}, ptr @emu_position"]


def _threadgroup_variables(module: llvm.Module) -> dict[str, str]:
    """The type of each that the kernel uses, by its symbol. Another kernel's do not count."""
    types = {}
    texts = [i.text for name in reachable(module, "emu_entry") for i in module.functions[name].body]
    for declaration in module.declarations:
        if declaration.startswith("@_ZGVZ"):  # The guard of a static variable.
            raise CannotEmulate("a threadgroup variable has an initialiser that is not constant")
        if variable := _THREADGROUP_VARIABLE.match(declaration):
            types[variable[1]] = leading_type(variable[2])
        else:
            texts.append(declaration)
    used = set(_SYMBOL_USE.findall("\n".join(texts)))
    return {symbol: type_ for symbol, type_ in types.items() if symbol in used}


def instrument(llvm_ir: str, buffer_count: int) -> Instrumented:
    """Threadgroup variables are numbered after the kernel's `buffer_count` buffers."""
    module = llvm.parse(llvm_ir)
    pointers, positions = Pointers(module), Positions(module)
    variables = _threadgroup_variables(module)
    sites = {Site("", 0): 0}

    declared = "\n".join(module.declarations)
    sizes = ", ".join(map(size_of, variables.values()))
    lines = [
        declared,
        *(line for name, line in _DECLARATIONS.items() if f"@{name}" not in declared),
        f"@emu_threadgroup_sizes = constant [{len(variables)} x i64] [{sizes}]",
    ]
    for function in module.functions.values():
        lines += _Rewriter(module, function, pointers, positions, sites).rewrite()
    if buffer_count + len(variables) > _MOST_BUFFERS or len(sites) > _MOST_SITES:
        raise CannotEmulate("it has too many threadgroup variables or lines")

    addresses = {}
    for number, symbol in enumerate(variables, buffer_count):
        address = _ADDRESS_TAG | number << _BUFFER_SHIFT | _OFFSET_BIAS
        addresses[symbol] = f"inttoptr (i64 {address} to ptr addrspace(3))"
    code = _SYMBOL_USE.sub(lambda use: addresses.get(use[0], use[0]), "\n".join(lines))
    for group in sorted(set(re.findall(r" (#\d+)\b", code))):
        code += f"\nattributes {group} = {{ {_ATTRIBUTES} }}"
    return Instrumented(code, list(sites), [_source_name(symbol) for symbol in variables])
