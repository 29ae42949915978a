"""Renders the templates, the user's before ours, into prompts that fit a model's context."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import jinja2

from autoresearch.errors import UsageError, unknown
from autoresearch.report import wording
from autoresearch.research.evidence import MEMORY, Evidence
from autoresearch.rewrite import Rewrite
from autoresearch.search.population import Member

_SHIPPED = Path(__file__).with_name("templates")
# Tokenizers give 2.7 to 4 for code. Erring low keeps a prompt within the context and the budget.
_BYTES_PER_TOKEN = 2.5
_FRAMING_TOKENS = 32

Move = Literal["refine", "rethink", "combine"]


def estimated_tokens(text: str) -> int:
    return math.ceil(len(text.encode(errors="replace")) / _BYTES_PER_TOKEN)


@dataclass(frozen=True)
class Prompt:
    system: str
    """The same for the whole of a workload's search."""
    step: str

    @property
    def text(self) -> str:
        return f"<!-- system -->\n{self.system}\n<!-- user -->\n{self.step}"

    @property
    def tokens(self) -> int:
        return estimated_tokens(self.system + self.step) + _FRAMING_TOKENS


@dataclass(frozen=True)
class Step:
    """What one request asks for."""

    workload: str
    parent: Member | None
    """None while the run has no kernel at all."""
    move: Move = "refine"
    other: Member | None = None
    """Another design, to combine with."""
    previous: Rewrite | None = None
    """The failure that this step is to repair."""
    setbacks: int = 0
    """Requests for it that have failed."""

    @property
    def repairs(self) -> int:
        return self.previous.repairs + 1 if self.previous else 0


class Templates:
    def __init__(self, own_folder: str | None) -> None:
        folders = [_SHIPPED]
        if own_folder is not None:
            folders.insert(0, _own_templates(Path(own_folder).expanduser()))
        self._environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader(folders, encoding="utf-8-sig"),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
            auto_reload=False,
        )
        self._environment.filters |= {
            "fenced": _fenced,
            "duration": wording.duration,
            "settings": wording.settings,
            "ceilings": wording.ceilings,
            "resources": wording.resources,
        }
        self._own = own_folder
        for path in _SHIPPED.iterdir():
            self._render(path.name, None)

    def brief(
        self,
        evidence: Evidence,
        parent: Member | None,
        run: str,
        shapes: list[dict[str, Any]],
        shape: int,
    ) -> str:
        """`shape` is the number of the evidence's workload among the run's `shapes`."""
        others = [evidence.kernel(m) for m in evidence.population.designs() if m is not parent]
        values = evidence.constants() | evidence.state(parent) | {"others": others, "run": run}
        return self._render("brief.md.j2", values | {"shapes": shapes, "shape": shape})

    def evidence(self, evidence: Evidence, member: Member) -> str:
        values = evidence.constants() | evidence.state(None) | {"kernel": evidence.kernel(member)}
        return self._render("evidence.md.j2", values)

    def prompt(self, evidence: Evidence, step: Step, most_tokens: int) -> Prompt | None:
        """The fullest that fits, if any does."""
        return next((p for p in self._shortening(evidence, step) if p.tokens <= most_tokens), None)

    def _shortening(self, evidence: Evidence, step: Step) -> Iterator[Prompt]:
        constants = evidence.constants()
        system = self._render("system.md.j2", constants)
        asked = {"move": step.move, "previous": step.previous, "other": None}
        if step.other:
            values = asked | {"other": evidence.kernel(step.other)} | evidence.state(step.parent)
            yield Prompt(system, self._render("step.md.j2", constants | values))
            asked["move"] = "refine"
        for memory in (MEMORY, MEMORY // 4, 0):
            values = constants | asked | evidence.state(step.parent, memory)
            yield Prompt(system, text := self._render("step.md.j2", values))
        yield Prompt(self._render("system.md.j2", constants | {"guide": ""}), text)

    def _render(self, name: str, values: dict[str, Any] | None) -> str:
        """With no values, only reads the template."""
        try:
            template = self._environment.get_template(name)
            return "" if values is None else template.render(values)
        except Exception as error:
            if self._own is None:
                raise
            where = name
            if isinstance(error, jinja2.TemplateSyntaxError):
                where = f"{error.name}, line {error.lineno}"
            raise UsageError(f"llm.templates={self._own}: {where}: {error}") from None


def _own_templates(folder: Path) -> Path:
    shipped = [path.name for path in _SHIPPED.iterdir()]
    if not folder.is_dir():
        raise UsageError(f"llm.templates={folder} is not a folder: give another, or null")
    found = [path.name for path in folder.iterdir() if not path.name.startswith(".")]
    if not set(found) & set(shipped):
        raise unknown(f"template in {folder}", found[0] if found else "", shipped)
    return folder


def _fenced(text: str, language: str = "") -> str:
    """In a fence that nothing inside it can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"
