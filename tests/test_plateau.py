"""When a search ends by itself. The judge is scripted."""

from pathlib import Path

import pytest

from autoresearch.cli.main import main

from .scripted_judge import kernel
from .support import records, summary

pytestmark = pytest.mark.usefixtures("scripted_search")

RUN = Path("r")
FLAT = [1 - step / 1e5 for step in range(90)]


def search(source, *words):
    Path("k.py").write_text(source)
    assert main(["task=softmax", "backend=cpu_c", "start=k.py", f"run={RUN}", *words]) == 0
    return summary(RUN)["trials"]


def test_the_default_budget_ends_at_a_plateau_and_a_given_one_goes_past_it(capfd):
    small = ["task.rows=1", "task.cols=8"]
    assert search(kernel(1.1, gains=FLAT), *small) == 6 + 40
    assert "40 trials have brought no gain" in capfd.readouterr().out
    assert len(records(RUN / "verdicts.jsonl")) == 1
    assert search(kernel(1.1, gains=FLAT), *small) == 6 + 40
    assert search(kernel(1.1, gains=FLAT), *small, "budget.trials=60") == 60
    assert search(kernel(1.1, gains=FLAT), *small, "budget.trials=null", "budget.minutes=1") == 90


@pytest.mark.parametrize(("speed", "trials"), [(1.0, 6 + 12), (0.98, 6 + 40)])
def test_it_ends_sooner_at_the_roofline_unless_a_library_is_faster(speed, trials):
    assert search(kernel(speed, gains=FLAT), "task.rows=12", "task.cols=1000") == trials


def test_a_gain_puts_the_end_off(monkeypatch):
    speeds = iter([1] * 30 + [1.02] * 60)
    monkeypatch.setattr("tests.scripted_judge.speed_of", lambda _: next(speeds))
    assert search(kernel(1, gains=FLAT), "task.rows=1", "task.cols=8") == 31 + 40
