"""Analyses of a kernel's IR: what is called, where pointers may lead, where threads wait."""

import re
from collections import defaultdict

from .llvm import NAME, Function, Instruction, Module, operands
from .source import USER_PARTS

_VALUE = re.compile(rf"%{NAME}")
_WAIT = "emu_wait_"


class Pointers:
    """Finds the plain pointers that may lead to a buffer or to threadgroup memory.

    They arise when a method is called on an object there. Checking every plain pointer instead
    would keep a thread's own variables out of registers.
    """

    def __init__(self, module: Module) -> None:
        self._functions = module.functions
        # Such pointers, and the variables that hold one, by function.
        self._shared: defaultdict[str, set[str]] = defaultdict(set)
        self._holders: defaultdict[str, set[str]] = defaultdict(set)
        pending = {
            function.name
            for function in module.functions.values()
            if any("addrspacecast" in instruction.text for instruction in function.body)
        }
        while pending:
            pending |= self._follow(module.functions[pending.pop()])

    def needs_check(self, function: Function, pointer: str) -> bool:
        """`pointer` is an operand, with its type."""
        if "addrspace(" in pointer:
            return True
        return pointer.rpartition(" ")[2] in self._shared[function.name]

    def _follow(self, function: Function) -> set[str]:
        """Returns the functions that must be looked at again."""
        shared, holders = self._shared[function.name], self._holders[function.name]
        known = len(holders)
        again = set()

        def leads_out(text: str) -> bool:
            return "addrspacecast" in text or not shared.isdisjoint(_VALUE.findall(text))

        for instruction in function.body:
            opcode, rest = instruction.opcode, instruction.rest
            if opcode in ("addrspacecast", "getelementptr", "phi", "select"):
                if leads_out(instruction.text):
                    shared.add(instruction.result)
            elif opcode == "store" and rest.startswith("ptr "):
                value, place, *_ = operands(rest)
                if leads_out(value):
                    holders.add(place)
            elif opcode == "load" and rest.startswith("ptr,"):
                if operands(rest)[1] in holders:
                    shared.add(instruction.result)
            elif callee := self._functions.get(instruction.callee):
                for parameter, argument in zip(
                    callee.parameters, instruction.arguments, strict=False
                ):
                    if not argument.startswith("ptr ") or not leads_out(argument):
                        continue
                    if re.match(r"(align \d+ )?ptr\b", rest):
                        shared.add(instruction.result)
                    if parameter not in self._shared[callee.name]:
                        self._shared[callee.name].add(parameter)
                        again.add(callee.name)
        return again | ({function.name} if len(holders) > known else set())


def reachable(module: Module, root: str) -> set[str]:
    """The names of the functions that `root` may call, and its own."""
    found, pending = set(), {root}
    while pending:
        found.add(name := pending.pop())
        callees = {instruction.callee for instruction in module.functions[name].body}
        pending |= (callees & module.functions.keys()) - found
    return found


def loops(function: Function) -> dict[int, range]:
    """For each branch that goes back, by its index, the indices of its whole loop."""
    labels: dict[str, int] = {}
    starts = {}
    for index, instruction in enumerate(function.body):
        if instruction.label:
            labels[instruction.label] = index
        elif instruction.opcode == "br":
            for target in re.findall(rf"label %({NAME})", instruction.rest):
                if target in labels:
                    starts[index] = labels[target]
    ends = {start: index for index, start in starts.items()}
    return {index: range(start, ends[start] + 1) for index, start in starts.items()}


class Positions:
    """Numbers the places where a thread can wait, in program order, as if all calls were inlined.

    They are barriers, collectives and the ends of loops that hold either. With these numbers the
    scheduler brings lanes together again after a branch, and tells one barrier from another.
    """

    def __init__(self, module: Module) -> None:
        self._functions = module.functions
        self._offsets: dict[str, dict[int, int]] = {}
        self._spans: dict[str, int] = {}

    def offsets(self, function: Function) -> dict[int, int]:
        """From the start of the function, by the index of each instruction that can wait."""
        if function.name in self._offsets:
            return self._offsets[function.name]
        offsets = self._offsets[function.name] = {}
        back_edges = loops(function)
        position = 0
        for index, instruction in enumerate(function.body):
            loop = back_edges.get(index)
            if loop and index == loop[-1] and self._may_part(function, loop, offsets):
                # A `continue` waits at the end of the loop too.
                offsets |= {edge: position for edge in back_edges if back_edges[edge] == loop}
                position += 1
            elif span := self._span(instruction):
                offsets[index] = position
                position += span
        self._spans[function.name] = position
        return offsets

    def _may_part(self, function: Function, loop: range, offsets: dict[int, int]) -> bool:
        """Whether a lane could skip a wait in the loop and get an iteration ahead of the others."""
        waits = [function.body[index] for index in offsets if index in loop]
        callees = [self._functions[w.callee] for w in waits if w.callee in self._functions]
        # The library's functions wait unconditionally.
        inner = [i for callee in callees for i in callee.body if i.file in USER_PARTS]
        body = function.body[loop.start : loop.stop]
        choices = sum(instruction.text.startswith(("br i1", "switch")) for instruction in body)
        return bool(waits) and (choices > 1 or bool(inner))

    def _span(self, instruction: Instruction) -> int:
        if callee := self._functions.get(instruction.callee):
            self.offsets(callee)
            return self._spans.get(callee.name, 0)  # Not yet known, in a recursive call.
        return int(instruction.callee.startswith(_WAIT))
