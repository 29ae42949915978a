"""A kernel file, and all that can be learnt about it without running it."""

import ast
import codecs
import hashlib
import importlib.util
import keyword
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from autoresearch.errors import Rejection, UsageError
from autoresearch.task import Option, Task
from autoresearch.trial import Param, Params, Status

MAX_BYTES = 256 * 1024
CONTRACT = ("run", "supports", "SPACE", "BUILT_IN")
"""The names by which a kernel file speaks to the judge."""


@dataclass(frozen=True)
class Kernel:
    name: str
    source: str
    space: dict[str, list[Param]]
    built_in: dict[str, Option]
    """The options that a rendered or exported kernel was built for, in place of the defaults."""
    positional: tuple[str, ...]
    keyword_only: tuple[str, ...]
    has_supports: bool
    incumbent: bool
    """Of a baseline: it is what the user runs today, and so the one to beat even if not fastest."""

    @classmethod
    def parse(cls, name: str, source: str) -> Self:
        if len(content := source.encode(errors="replace")) > MAX_BYTES:
            raise _too_long(name, content)
        if "\0" in source:
            line = source.partition("\0")[0].count("\n") + 1
            raise refusal(name, line, "syntax error: a NUL byte")
        try:
            tree = ast.parse(source)
            compile(tree, name, "exec", dont_inherit=True)
        except SyntaxError as error:
            raise refusal(name, error.lineno or 1, f"syntax error: {error.msg}") from None
        except (ValueError, RecursionError, MemoryError) as error:
            raise refusal(name, 1, f"Python cannot parse this: {error}") from None
        bound = _top_level(tree)
        _refuse_other_case(name, tree, bound)
        if "run" not in bound:
            last = len(source.splitlines()) or 1
            raise refusal(name, last, "the file ends with no top-level `def run(...)`")
        run = bound["run"]
        positional, keyword_only = [], []
        if isinstance(run, ast.FunctionDef):
            positional = [argument.arg for argument in run.args.posonlyargs + run.args.args]
            keyword_only = [argument.arg for argument in run.args.kwonlyargs]
        return cls(
            name.encode(errors="replace").decode(),
            source,
            _space(name, bound["SPACE"]) if "SPACE" in bound else {},
            _literal_dict(name, "BUILT_IN", bound["BUILT_IN"]) if "BUILT_IN" in bound else {},
            tuple(positional),
            tuple(keyword_only),
            "supports" in bound,
            "INCUMBENT" in bound,
        )

    @staticmethod
    def hash_of(source: str) -> str:
        return hashlib.sha256(source.encode()).hexdigest()[:16]

    @property
    def hash(self) -> str:
        return self.hash_of(self.source)

    @property
    def defaults(self) -> Params:
        return {name: choices[0] for name, choices in self.space.items()}

    def unserved_option(self, workload: Task) -> str | None:
        """An option that `workload` sets and `run` does not name, if there is one."""
        served = workload.option_defaults() | self.built_in
        free = self.positional + self.keyword_only + workload.judge_options
        for name, value in workload.options.items():
            if name not in free and value != served[name]:
                return name
        return None

    def as_built(self, workload: Task) -> Task:
        """`workload` with the options that the kernel has built in."""
        for name, value in self.built_in.items():
            workload = workload.with_option(name, value)
        return workload

    def excuse(self, workload: Task) -> str:
        """Why the kernel does not serve `workload`, given that it does not."""
        option = self.unserved_option(workload)
        reason = "its `supports` excludes these sizes, this dtype or this device"
        if option and option in self.built_in:
            reason = f"it was built for task.{option}={str(self.built_in[option]).lower()}"
        elif option:
            reason = f"its `run` does not name the option `{option}`"
        return f"{self.name} does not serve {workload.label}: {reason}"

    def option_keywords(self, workload: Task) -> dict[str, Option]:
        """The options to pass. One that only switches on an input of its name is that input."""
        inputs = {
            operand.name
            for name, value in workload.options.items()
            if isinstance(value, bool)
            for operand in workload.with_option(name, True).inputs
        }
        named = {*self.keyword_only, *(name for name in self.positional if name not in inputs)}
        return {name: value for name, value in workload.options.items() if name in named}


@dataclass(frozen=True)
class Candidate:
    """A kernel with a value for each of its parameters."""

    kernel: Kernel
    params: Params
    library: bool = False
    """A baseline: trusted, and free to call its framework."""


def read_source(path: Path) -> str:
    """The text of a kernel file, decoded as Python would decode it."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the kernel file {path}: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise _too_long(path.name, content)
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise refusal(path.name, 1, "the file is UTF-16, which Python cannot run; save it as UTF-8")
    try:
        return importlib.util.decode_source(content)
    except (SyntaxError, UnicodeDecodeError):
        line = content.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
        raise refusal(path.name, line, "the text is not UTF-8; save it as UTF-8") from None


def refusal(name: str, line: int, reason: str) -> Rejection:
    return Rejection(Status.REFUSED, f"{name}, line {line}: {reason}")


def _too_long(name: str, content: bytes) -> Rejection:
    reason = f"the file passes the limit of {MAX_BYTES // 1024} KiB here"
    return refusal(name, content.count(b"\n", 0, MAX_BYTES) + 1, reason)


def _top_level(tree: ast.Module) -> dict[str, ast.stmt]:
    """The last top-level statement that binds each name."""
    bound: dict[str, ast.stmt] = {}
    for statement in tree.body:
        match statement:
            case ast.FunctionDef(name=name) | ast.AnnAssign(target=ast.Name(id=name)):
                bound[name] = statement
            case ast.Assign(targets=targets):
                bound |= {item.id: statement for item in targets if isinstance(item, ast.Name)}
    return bound


def _refuse_other_case(file: str, tree: ast.Module, bound: dict[str, ast.stmt]) -> None:
    """A `space` that nothing reads was meant as `SPACE`, and would be ignored."""
    lacking = {name.lower(): name for name in CONTRACT if name not in bound}
    for name in (name for name in bound if name.lower() in lacking):
        uses = (node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id == name)
        if not any(isinstance(use.ctx, ast.Load) for use in uses):
            reason = f"nothing reads `{name}`: write `{lacking[name.lower()]}`"
            raise refusal(file, bound[name].lineno, reason)


def _literal_dict(file: str, name: str, statement: ast.stmt) -> dict[str, Any]:
    node = getattr(statement, "value", None)
    if not isinstance(node, ast.Dict):
        example = '{"block": [64, 128]}'
        raise refusal(file, statement.lineno, f"{name} must be a literal dict, such as {example}")
    entries: dict[str, Any] = {}
    for key, value in zip(node.keys, node.values, strict=True):
        label = key.value if isinstance(key, ast.Constant) else None
        if not isinstance(label, str) or not label.isidentifier():
            raise refusal(file, value.lineno, f"each key of {name} must be a name in quotes")
        if keyword.iskeyword(label):
            raise refusal(file, value.lineno, f"{label!r} is a Python keyword: rename it in {name}")
        if label in entries:
            raise refusal(file, value.lineno, f"{name} has {label!r} twice")
        try:
            entries[label] = ast.literal_eval(value)
        except (ValueError, TypeError):
            reason = f"{name}[{label!r}] must be written out: it is read without running the file"
            raise refusal(file, value.lineno, reason) from None
    return entries


def _space(file: str, statement: ast.stmt) -> dict[str, list[Param]]:
    entries = _literal_dict(file, "SPACE", statement)
    node = getattr(statement, "value")  # noqa: B009 - known to be a dict display by now
    space = {}
    for (name, choices), value in zip(entries.items(), node.values, strict=True):
        if not isinstance(choices, list | tuple) or not choices:
            raise refusal(file, value.lineno, f"SPACE[{name!r}] must be a list of choices")
        if not all(map(_is_param, choices)):
            reason = f"SPACE[{name!r}] may hold only finite numbers, strings, booleans and None"
            raise refusal(file, value.lineno, reason)
        space[name] = list(dict.fromkeys(choices))
    return space


def _is_param(value: object) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    if isinstance(value, str):
        return not any("\ud800" <= character <= "\udfff" for character in value)
    return value is None or isinstance(value, int)
