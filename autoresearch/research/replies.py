"""From a model's reply to a hypothesis and a kernel's source, or to the reason that it has none."""

import re
import textwrap
from dataclasses import dataclass

from autoresearch.rewrite import Flaw
from autoresearch.text import clipped

LONGEST_HYPOTHESIS = 400
_TAGS = "think|thinking|thought|reasoning|reflection|scratchpad"
_REASONED = re.compile(rf"<({_TAGS})>.*?</\1>", re.DOTALL | re.IGNORECASE)
# Some chat templates open the tag in the prompt, so that the reply only closes it.
_REASONING = re.compile(rf"\A.*(?:</(?:{_TAGS})>|\[/THINK\])", re.DOTALL | re.IGNORECASE)
_OPEN_REASONING = re.compile(rf"\s*(?:<(?:{_TAGS})>|\[THINK\])", re.IGNORECASE)
_HYPOTHESIS = re.compile(
    r"^[ \t#*_>]*hypothesis[ \t*_]*(?::|$)[\s*_]*(.+?)(?=\n\s*(?:\n|```|~~~|<{5})|\Z)",
    re.DOTALL | re.IGNORECASE | re.MULTILINE,
)
_FENCE = re.compile(r"[ \t]*(`{3,}|~{3,})([^`]*)")
_EDIT_START = re.compile(r"^[ \t]*<{5,} ?SEARCH[ \t]*$", re.MULTILINE)
_EDIT = re.compile(
    r"[^\n]*\n(.*?)^[ \t]*={5,}[ \t]*\n(.*?)^[ \t]*>{5,} ?REPLACE", re.DOTALL | re.MULTILINE
)
_DEFINES_RUN = re.compile(r"^(?:def run\(|run *=)", re.MULTILINE)


@dataclass(frozen=True)
class Reading:
    hypothesis: str
    source: str | None = None
    flaw: Flaw | None = None
    message: str = ""


class _Unusable(Exception):
    def __init__(self, flaw: Flaw, message: str) -> None:
        self.flaw, self.message = flaw, message


def read_reply(reply: str, parent_source: str, *, cut_off: bool) -> Reading:
    text = re.sub(r"\r\n?", "\n", reply).encode(errors="replace").decode()
    text = _REASONING.sub("", _REASONED.sub("", text))
    text = re.sub(r"(?<=[^\s`])(?=```\s*\Z)", "\n", text)  # A fence at the end of the last line.
    if _OPEN_REASONING.match(text):
        text, cut_off = "", True
    hypothesis = _hypothesis(text)
    try:
        if cut_off:
            raise _cut_off()
        if not text.strip():
            raise _Unusable(Flaw.EMPTY, "the reply was empty")
        return Reading(hypothesis, _source(text, parent_source))
    except _Unusable as problem:
        return Reading(hypothesis, None, problem.flaw, problem.message)


def _cut_off() -> _Unusable:
    message = "the reply was cut off before its end; think less, and prefer edits to a whole file"
    return _Unusable(Flaw.CUT_OFF, message)


def _hypothesis(text: str) -> str:
    """The labelled one, or else the opening paragraph."""
    labelled = _HYPOTHESIS.search(text)
    words = labelled[1] if labelled else re.split(r"\n\s*\n|```|~~~|<{5}", text.strip())[0]
    return clipped(words, LONGEST_HYPOTHESIS)


def _source(text: str, parent: str) -> str:
    """The last whole file, or the parent, with any edits that come after it."""
    source, after = None, 0
    for end, block in _blocks(text):
        is_file = _DEFINES_RUN.search(block) and not _EDIT_START.search(block)
        if is_file and (source is None or block.strip() != parent.strip()):
            source, after = block, end
    if edits := _EDIT_START.split(text[after:])[1:]:
        source = parent if source is None else source
        for number, edit in enumerate(edits, start=1):
            source = _edited(source, edit, number)
    if source is None and _DEFINES_RUN.search(text) and not re.search("```|~~~", text):
        source = _HYPOTHESIS.sub("", text, count=1).strip() + "\n"
    if source is None:
        message = "the reply had no code block with a top-level `def run`, and no SEARCH block"
        raise _Unusable(Flaw.NO_CODE, message)
    return source


def _blocks(text: str, *, mind_strings: bool = True) -> list[tuple[int, str]]:
    """Each fenced block, with where it ends."""
    blocks, position = [], 0
    opening, start = "", 0
    for line in text.split("\n"):
        fence = _FENCE.fullmatch(line)
        if fence and not opening:
            opening, start = fence[1], position + len(line) + 1
        elif fence and fence[1].startswith(opening) and not fence[2].strip():
            block = text[start:position]
            if not (mind_strings and block.count('"""') % 2):
                blocks.append((position, textwrap.dedent(block)))
                opening = ""
        position += len(line) + 1
    if opening and mind_strings:  # An edit or a snippet may hold half a string.
        return _blocks(text, mind_strings=False)
    if opening and text[start:].strip():
        raise _cut_off()
    return blocks


def _edited(source: str, edit: str, number: int) -> str:
    if (parts := _EDIT.match(edit)) is None:
        message = f"edit {number} lacks its ======= line or its >>>>>>> REPLACE line"
        raise _Unusable(Flaw.BAD_EDIT, message)
    old, new = parts[1].removesuffix("\n"), parts[2].removesuffix("\n")
    if not old.strip():
        raise _Unusable(Flaw.BAD_EDIT, f"edit {number} has nothing under SEARCH")
    pattern = r"[ \t]*\n".join(re.escape(line.rstrip()) for line in old.split("\n"))
    whole_lines = list(re.finditer(rf"^{pattern}[ \t]*$", source, re.MULTILINE))
    places = whole_lines or list(re.finditer(pattern, source))
    if len(places) != 1:
        raise _Unusable(
            Flaw.BAD_EDIT,
            f"the SEARCH text of edit {number} must occur exactly once in the file, and occurs "
            f"{len(places)} times: {clipped(old, 200)}",
        )
    return source[: places[0].start()] + new + source[places[0].end() :]
