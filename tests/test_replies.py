import pytest
from hypothesis import given
from hypothesis import strategies as st

from autoresearch.research.replies import read_reply
from autoresearch.rewrite import Flaw

PARENT = "A = 1\nAB = 1\n\n\ndef run(x):\n    y = x\n    return y\n"
NEW = PARENT.replace("A = 1", "A = 2")
DRAFT = PARENT.replace("A = 1", "A = 3")


def block(source, fence="```", language="python"):
    return f"{fence}{language}\n{source}{fence}\n"


def edit(old, new):
    return f"<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE\n"


USABLE = {
    "a file": block(NEW),
    "no language": block(NEW, language=""),
    "tildes": block(NEW, "~~~"),
    "CRLF": block(NEW).replace("\n", "\r\n"),
    "no fence": NEW,
    "a fence on the last line": f"```python\n{NEW.rstrip()}```",
    "a reflection after it": block(NEW) + "<reflection>Good.</reflection>",
    "indented in a list": "".join(f"   {line}\n" for line in block(NEW).splitlines()),
    "snippets around it": block("x = 1\n") + block(NEW) + block("pip list\n", language="sh"),
    "a draft before it": block(DRAFT) + "Better:\n" + block(NEW),
    "the parent quoted after it": block(NEW) + "It was:\n" + block(PARENT),
    "an edit": edit("A = 1", "A = 2"),
    "an edit in a fence": block(edit("A = 1\nAB = 1\n\n\ndef run(x):", NEW.split("\n    y")[0])),
    "edits in turn": edit("A = 1", "A = 3") + "Then:\n" + edit("A = 3", "A = 2"),
    "an edit with trailing spaces": edit("A = 1  \nAB = 1 ", "A = 2\nAB = 1"),
    "an edit of its own file": block(DRAFT) + edit("A = 3", "A = 2"),
}
UNUSABLE = {
    "": Flaw.EMPTY,
    " \n\t": Flaw.EMPTY,
    f"<think>{block(NEW)}</think>": Flaw.EMPTY,
    "I would tile the loop.": Flaw.NO_CODE,
    block("total += x\n"): Flaw.NO_CODE,
    block("-def run(x):\n+def run(y):\n", language="diff"): Flaw.NO_CODE,
    f"```python\n{NEW}": Flaw.CUT_OFF,
    f"<think>Perhaps\n{block(NEW)}": Flaw.CUT_OFF,
    edit("B = 7", "B = 8"): Flaw.BAD_EDIT,
    edit("= 1", "= 2"): Flaw.BAD_EDIT,
    edit("", "B = 8"): Flaw.BAD_EDIT,
    edit("A = 1", "A = 2") + edit("A = 1", "A = 3"): Flaw.BAD_EDIT,
    edit("A = 1", "A = 2") + "<<<<<<< SEARCH\nAB = 1\n=======\n": Flaw.BAD_EDIT,
}


@pytest.mark.parametrize("code", USABLE.values(), ids=USABLE)
@pytest.mark.parametrize("thought", ["", f"<think>\n{block(DRAFT)}</think>\n", "Hm.</think>"])
def test_usable(code, thought):
    reading = read_reply(f"{thought}**Hypothesis:** more\nof it.\n\n{code}", PARENT, cut_off=False)
    assert (reading.source, reading.hypothesis, reading.flaw) == (NEW, "more of it.", None)


@pytest.mark.parametrize(("text", "flaw"), UNUSABLE.items())
def test_unusable(text, flaw):
    reading = read_reply(text, PARENT, cut_off=False)
    assert (reading.source, reading.flaw) == (None, flaw)
    assert reading.message


def test_a_whole_file_in_a_reply_that_was_cut_off_may_be_a_draft():
    assert read_reply(block(NEW) + "But wait", PARENT, cut_off=True).flaw is Flaw.CUT_OFF


@pytest.mark.parametrize("fence", ["```", "````"])
def test_a_docstring_may_hold_a_fence(fence):
    source = f'"""\n```\nexample\n```\n"""\n{NEW}'
    assert read_reply(block(source, fence), PARENT, cut_off=False).source == source


def test_an_edit_keeps_its_backslashes():
    reading = read_reply(edit("    y = x", r'    y = "\1\n"'), PARENT, cut_off=False)
    assert r'y = "\1\n"' in reading.source


PIECES = ["```", "python", "\n", "<think>", "</think>", "<<<<<<< SEARCH", "=======", "Hypothesis:"]
PIECES += [">>>>>>> REPLACE", "def run(", "A = 1", "\r", "\ud800", "\0"]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=5), max_size=30).map("".join))
def test_any_text_gives_a_storable_source_or_a_flaw(text):
    reading = read_reply(text, PARENT, cut_off=False)
    assert (reading.source is None) != (reading.flaw is None)
    assert b"\r" not in f"{reading.source}{reading.hypothesis}{reading.message}".encode()
