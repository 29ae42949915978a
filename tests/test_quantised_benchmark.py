"""benchmarks/quantised.py, with a scripted judge."""

import importlib
import sys

import pytest

from autoresearch.cli.main import main

from . import scripted_judge
from .support import ROOT
from .test_catalogue import record


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    yield importlib.import_module("quantised")
    del sys.modules["quantised"], sys.modules["catalogue"]


def test_one_search_gives_a_record_for_each_of_a_formats_rows(
    script, scripted_search, tmp_path, monkeypatch, capsys
):
    (tmp_path / "k.py").write_text(scripted_judge.kernel(1.5).replace("run(x,", "run(x, w,"))
    commands = []

    def call(command, **_):
        commands.append(command)
        return main([*command[3:], "start=k.py"])

    monkeypatch.setattr("subprocess.call", call)
    monkeypatch.setattr(script, "GGML", "torch, dequantising at each call")
    words = ["run", "a.jsonl", "q4_k-1x4096x*", "q4_k-8x*", "--ggml", "bin", "--missing"]
    for _ in range(2):
        assert script.run(script.parser().parse_args(words)) == 0
    assert len(commands) == 1
    assert "backend.ggml=bin" in commands[0]
    text = script.table(script.catalogue.merged([tmp_path / "a.jsonl"]))
    assert "| Q4_K | 8×4096×14336 | 66.7 | k.py | 100.0 | 1.500× (1.492 to 1.507) |" in text
    assert "on 2 of 15 rows, is 1.500×" in text
    assert "m=512: not timed" in text


@pytest.mark.parametrize(
    ("first", "rest", "outcome"),
    [
        ({"ggml": 1.01}, 1.3, "is met"),
        ({"ggml": 0.99}, 1.3, "is **not met**"),
        ({"ggml": 1.2}, 1.2, "is **not met**"),
        ({"torch": 9}, 1.3, "is undecided"),
    ],
)
def test_the_target_needs_every_row_timed_against_ggml(script, first, rest, outcome):
    one, *others = [row.name for row in script.ROWS if row.sizes["m"] == 1]
    records = [record(one, "1", first), *(record(name, "1", {"ggml": rest}) for name in others)]
    assert f"1.25× with none under 1× {outcome}." in script.table(records)
