"""Runs with something in every part of their page, and a reader for such a page."""

import collections
import runpy
import shlex
from html.parser import HTMLParser
from pathlib import Path

from autoresearch.cli.main import main

from .scripted_judge import kernel
from .support import ROOT

RUN = Path("r")
SOFTMAX = ["task=softmax", "backend=cpu_c", "task.rows=8", "task.cols=64"]
MARKUP = "</pre></title><script>document.title='ran'</script><img src=x> {{ 7*7 }} [bold]"


class Page(HTMLParser):
    """`text` is by the id of a section or of the verdict, and under None it is all of it."""

    def __init__(self, folder=RUN):
        super().__init__()
        self.text, self.tags, self.links = collections.defaultdict(str), set(), []
        self.commands, self._within, self._in_command = [], {None: None}, False
        self.feed((folder / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        found = dict(attributes)
        self.tags.add(tag)
        self.links += [found[key] for key in ("href", "src") if key in found]
        self._in_command = found.get("class") == "command"
        if "id" in found:
            self._within[tag] = found["id"]

    def handle_endtag(self, tag):
        self._within.pop(tag, None)
        self._in_command = False

    def handle_data(self, data):
        for name in self._within.values():
            self.text[name] += data
        if self._in_command:
            self.commands.append(shlex.split(data.removeprefix("python -m autoresearch")))


def search(*words, source=None, run=RUN):
    Path("start.py").write_text(source or kernel(1, gains=(1, 2, 0.5)))
    return main([*SOFTMAX, "start=start.py", f"run={run}", *words])


def submit(source, note):
    Path("mine.py").write_text(source)
    return main(["submit", f"run={RUN}", "kernel=mine.py", f"note={note}"])


def eventful_run(note="wider loads"):
    """Rewrite 1 wins, 2 and 3 fail in each tier, 4 is slower, and 5 is no kernel."""
    search()
    submit(f"# {note}\n{kernel(3)}", note)
    submit(kernel(4, fault="quick"), "a typo")
    submit(kernel(5, fault="full"), "skip the tail")
    submit(kernel(0.1), "a poor idea")
    submit("def run(:", "half a file")


def make_night(path, trials):
    runpy.run_path(str(ROOT / "benchmarks/report.py"))["make_night"](path, trials)
