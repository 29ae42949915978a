"""The report command, and the reports that searches and sweeps write as they go."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from autoresearch.cli import repeat
from autoresearch.cli.arguments import Arguments
from autoresearch.cli.display import Display
from autoresearch.errors import UsageError
from autoresearch.report import fast_p, table
from autoresearch.report.account import Account
from autoresearch.report.page import provisionally
from autoresearch.report.publish import publish
from autoresearch.report.run_page import lead_of, run_page
from autoresearch.report.sweep import Comparison, sweep_page
from autoresearch.report.table import Table
from autoresearch.search.session import Publish, Result, State
from autoresearch.store.files import replace_file
from autoresearch.store.folder import CHART, PAGE, RESULTS, RunFolder, holds_run, in_use
from autoresearch.store.sweep import holds_sweep, read_sweep


def report(arguments: Arguments) -> int:
    if (path := arguments.paths.get("run")) is None:
        raise UsageError("report needs a run or a sweep, such as: report run=runs/NAME")
    for word in (*arguments.flags, *arguments.overrides):
        raise UsageError(f"report takes only run=, and not {word.partition('=')[0]}")
    display = Display()
    if holds_run(path):
        with _from_elsewhere(path):
            account = Account(RunFolder(path), running=in_use(path))
            write(account, with_chart=True)
        lead = lead_of(account)
        display.say(lead.title)
        display.say(provisionally(lead.verdict, account.provisional), "bold")
    elif holds_sweep(path):
        for job in read_sweep(path).jobs:
            _report_job(path / job.name, display)
        with _from_elsewhere(path):
            show_sweep(path, display)
    else:
        raise UsageError(f"{path} holds no run and no sweep: give the folder that one has made")
    display.field("report", str(path / PAGE))
    return 0


@contextlib.contextmanager
def reporting(folder: RunFolder, display: Display | None = None) -> Iterator[Publish]:
    """Publishes a run's results. However the run ends, its page is not left saying that it runs."""
    state, rewrites = None, len(folder.rewrites.records)

    def publish_and_report(result: Result, with_report: bool) -> None:
        nonlocal state
        publish(folder, result)
        if with_report:
            running = result.state is State.RUNNING
            write(Account(folder, running=running), with_chart=not running)
            if display and running and state is None:
                display.note(f"to follow the run, open {folder.path / PAGE}, and reload it")
            state = result.state

    try:
        yield publish_and_report
    finally:
        turned_away = state is None and len(folder.rewrites.records) > rewrites
        if state is State.RUNNING or turned_away:
            with contextlib.suppress(OSError, UsageError):  # The run's own failure matters more.
                write(Account(folder, running=False), with_chart=False)


def report_sweep(path: Path) -> tuple[Comparison, list[Table]]:
    """Write a sweep's page and table. Any process may, at any time."""
    sweep = read_sweep(path)
    comparison, more = Comparison(sweep), fast_p.tables(list(map(sweep.folder, sweep.jobs)))
    replace_file(
        path / RESULTS, table.tsv(comparison.table.columns, comparison.table.rows).encode()
    )
    replace_file(path / PAGE, sweep_page(comparison, more, repeat.of_sweep(sweep)))
    return comparison, more


def show_sweep(path: Path, display: Display) -> None:
    """Write them, and show the comparison in the terminal too."""
    comparison, more = report_sweep(path)
    for warning in comparison.sweep.warnings:
        display.warning(warning)
    display.tables([each for each in (comparison.table, *more) if each.rows])
    display.say(f"\n{provisionally(comparison.verdict, comparison.provisional)}", "bold")


def _report_job(path: Path, display: Display) -> None:
    try:
        with _from_elsewhere(path):
            if holds_run(path):
                write(Account(RunFolder(path), running=in_use(path)), with_chart=False)
    except UsageError as error:
        display.warning(str(error))


def write(account: Account, *, with_chart: bool) -> None:
    folder = account.folder
    timed = {t.number for shape in account.shapes for t in shape.trials if shape.speed(t)}
    rows = table.rows(folder.trials.records, folder.verdicts.records, timed)
    folder.write(RESULTS, table.tsv(table.COLUMNS, rows).encode())
    folder.write(PAGE, run_page(account, repeat.of_run(folder)))
    if with_chart:
        from autoresearch.report.chart import progress_chart  # Matplotlib is slow to import.

        folder.write(CHART, progress_chart(account))


@contextlib.contextmanager
def _from_elsewhere(path: Path) -> Iterator[None]:
    """Such a folder may be read-only, or have been edited."""
    try:
        yield
    except OSError as error:
        message = f"cannot write the report of {path} ({error.strerror}): try a copy of the folder"
        raise UsageError(message) from None
    except (ArithmeticError, ValueError) as error:
        message = f"{path} holds a figure that no run could have measured ({error}): restore it"
        raise UsageError(message) from None
