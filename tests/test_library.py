"""The kernel library and `autoresearch.load`. The judge is scripted, except where it is named."""

import dataclasses
import errno
import json
import os
import random
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import autoresearch
from autoresearch import operation, shipped
from autoresearch.backend import Device
from autoresearch.backends.cpu_c.backend import CpuC
from autoresearch.cli.main import main
from autoresearch.errors import Rejection, UsageError
from autoresearch.export.best import standalone
from autoresearch.judge.lab import UNREPEATABLE
from autoresearch.kernel import Candidate, Kernel
from autoresearch.search.librarian import Librarian
from autoresearch.search.progress import Champion, Standing
from autoresearch.store.library import VARIABLE, Library, read_entry
from autoresearch.tasks.softmax import Softmax
from autoresearch.trial import Outcome, Peer, Speedup, Status

from . import scripted_judge
from .scripted_judge import kernel
from .scripted_model import InProcess, Script
from .support import ROOT, SMALL_RMSNORM, cli, environment, records, summary, trials, wait_until

STORED = ROOT / "tests/stored/library-1"
GAINS = (1, 1.1, 1.2, 1.3, 1.4)
X = np.ones((8, 16), np.float32)


@pytest.fixture
def library(scripted_search, monkeypatch, tmp_path):
    """The one shipped kernel has at best 1.4 times the baseline's speed."""
    monkeypatch.setenv(VARIABLE, str(tmp_path / "my library"))
    monkeypatch.setattr("autoresearch.export.best._helpers_names", lambda _: [])  # It is slow.
    monkeypatch.setattr(operation, "_device", lambda _: scripted_judge.Lab.device)
    ship(monkeypatch, kernel(1, gains=GAINS))
    return Library.chosen()


def ship(monkeypatch, source):
    monkeypatch.setattr("autoresearch.catalogue.shipped_kernels", lambda *_: [parsed(source)])


def parsed(source):
    return Kernel.parse("k.py", source)


def change_device(monkeypatch, **changes):
    device = dataclasses.replace(scripted_judge.Lab.device, **changes)
    monkeypatch.setattr(scripted_judge.Lab, "device", device)


def search(*words, rows=8):
    run = Path(f"run{len(list(Path().glob('run*')))}")
    usual = ["task=softmax", "backend=cpu_c", f"task.rows={rows}", "task.cols=16", f"run={run}"]
    assert main([*words, *usual]) == 0
    return run


def submit(source, *words, **keywords):
    Path("mine.py").write_text(source)
    return search("submit", "kernel=mine.py", *words, **keywords)


def plant(speed, rows=8):
    """What a submission would leave, without the cost of a command."""
    lab, workload = scripted_judge.Lab(CpuC()), Softmax(rows=rows, cols=16, dtype="float32")
    candidate = Candidate(parsed(kernel(speed)), {"gain": 1})
    exported = standalone(candidate, workload, lab.backend, lab.device).kernel
    with scripted_judge.Examiner(lab, {}).full(candidate, workload) as examination:
        findings = examination.measured(sustained=True)
    champion = Champion(SimpleNamespace(kernel="planted"), candidate, exported, findings)
    librarian = Librarian(Library.chosen(), lab.backend, lab.device, Path("earlier"), pytest.fail)
    librarian.keep(Standing(workload, SimpleNamespace(kept=[]), champion=champion))


def speeds(run):
    return [trial["speedup"] for trial in trials(run)]


def held(library):
    return {entry.sizes["rows"]: entry.measurement.speedup.ratio for entry in library.entries()}


def runs_kernel(loaded, x=X):
    """A scripted kernel returns nothing."""
    if (result := loaded(x)) is not None:
        np.testing.assert_allclose(result, 1 / x.shape[-1])
    return result is None


def test_a_repeat_search_begins_with_its_earlier_best_and_judges_it_first(library):
    assert speeds(search())[0] == 1
    again = search()
    assert speeds(again)[0] == 1.4
    assert sorted(speeds(again)) == list(GAINS)
    first = records(again / "verdicts.jsonl")[0]
    assert (first["trial"], first["decision"]) == (1, "kept")
    assert first["elapsed_s"] <= trials(again)[1]["elapsed_s"]


def test_a_new_shape_begins_with_the_nearest_winners_whoever_wrote_them(library):
    for rows, speed in {1000: 7, 2: 2, 16: 3, 64: 4}.items():
        plant(speed, rows=rows)
    submit(kernel(5), rows=400)
    run = search(rows=24)
    assert speeds(run)[:5] == [3, 4, 2, 5, 1]
    assert summary(run)["best"]["kernel"] == "rewrite 1 (library)"
    assert held(library)[24] == 5


def test_a_kernel_that_proves_wrong_is_taken_out_at_every_size(library, monkeypatch, capfd):
    plant(9, rows=8)
    plant(9, rows=16)
    honest = scripted_judge.Examiner.full

    def stricter(self, candidate, workload):
        if "SPEED = 9" in candidate.kernel.source:
            raise Rejection(Status.WRONG, "the last row is missing")
        return honest(self, candidate, workload)

    monkeypatch.setattr(scripted_judge.Examiner, "full", stricter)
    assert summary(search())["best"]["speedup"] == 1.4
    assert held(library) == {8: 1.4}
    assert "has proved wrong" in capfd.readouterr().out


def fail(monkeypatch, speed, status, message="it failed"):
    """That kernel's trials."""
    honest = scripted_judge.Examiner.quick

    def quick(self, candidate, *rest):
        doomed = f"SPEED = {speed}" in candidate.kernel.source
        return Outcome(status, message) if doomed else honest(self, candidate, *rest)

    monkeypatch.setattr(scripted_judge.Examiner, "quick", quick)


@pytest.mark.parametrize(
    ("status", "message", "left"),
    [
        (Status.WRONG, "the last row is missing", {8: 1.4}),
        (Status.WRONG, UNREPEATABLE, {8: 9, 16: 9}),
        (Status.REFUSED, "it tampered with the judge", {8: 1.4}),
        (Status.RUNTIME_ERROR, "an illegal memory access", {8: 1.4, 16: 9}),
        (Status.TIMEOUT, "still running", {8: 9, 16: 9}),
    ],
)
def test_a_failure_takes_out_what_it_puts_in_doubt(library, monkeypatch, status, message, left):
    plant(9, rows=8)
    plant(9, rows=16)
    fail(monkeypatch, 9, status, message)
    search("judge.deterministic=true")
    assert held(library) == left


def test_a_search_that_did_not_start_from_the_library_takes_out_too(library, monkeypatch):
    search(rows=16)
    fail(monkeypatch, 1, Status.WRONG)
    assert main(["-m", "task=softmax", "backend=cpu_c", "seed=1"]) == 1
    assert not held(library)


@pytest.mark.parametrize("status", [Status.BAD_MEASUREMENT, Status.TIMEOUT])
def test_a_winner_that_its_own_run_has_dropped_is_not_served(library, monkeypatch, status):
    run = search()

    def full(*_):
        raise Rejection(status, "it failed")

    monkeypatch.setattr(scripted_judge.Examiner, "full", full)
    assert main([f"run={run}"]) == 1
    assert not runs_kernel(autoresearch.load("softmax"))


def test_a_win_that_has_become_a_tie_is_not_served_without_a_closing_measurement(library):
    plant(3)
    (entry,) = library.entries()
    tie = dataclasses.replace(entry.measurement, speedup=Speedup(1, 0.9, 1.1), sustained=None)
    library.offer(dataclasses.replace(entry, measurement=tie))
    assert not runs_kernel(autoresearch.load("softmax"))


def test_a_win_over_an_incumbent_alone_says_nothing_of_the_framework(library, monkeypatch):
    usual = autoresearch.catalogue.baselines
    incumbent = Kernel.parse("ggml", "INCUMBENT = True\ndef run(x): pass")
    monkeypatch.setattr("autoresearch.catalogue.baselines", lambda *a: [*usual(*a), incumbent])
    monkeypatch.setattr(scripted_judge.Examiner, "_library", lambda *_: "ggml")
    plant(3)
    assert not runs_kernel(autoresearch.load("softmax"))


def test_start_and_sweeps_add_to_the_library_and_do_not_start_from_it(library):
    Path("mine.py").write_text(kernel(2))
    search("start=mine.py")
    Path("mine.py").write_text(kernel(0.5))
    assert speeds(search("start=mine.py")) == [0.5]
    assert held(library) == {8: 2}
    sweep = search("-m", "seed=0,1", rows=4)
    jobs = [path.parent for path in sweep.glob("*/trials.jsonl")]
    assert [(speeds(job)[0], max(speeds(job))) for job in jobs] == [(1, 1.4)] * 2
    assert held(library) == {8: 2, 4: 1.4}


def test_a_resume_needs_no_library_and_takes_nothing_new_from_it(library):
    plant(3, rows=16)
    plant(2, rows=64)
    run = search("budget.trials=1")
    library.clear()
    plant(9)
    assert main([f"run={run}", "budget.trials=20"]) == 0
    assert speeds(run)[:2] == [3, 2]
    assert max(speeds(run)) == 3
    assert held(library) == {8: 9}


def test_a_whole_model_starts_from_the_library_and_fills_it(library, monkeypatch):
    script = Script()
    monkeypatch.setattr("autoresearch.proof.stage.Child", InProcess)
    monkeypatch.setattr("autoresearch.proof.vetting._ROUNDS", 8)
    monkeypatch.setattr(CpuC, "models", lambda _: script)
    plant(3)
    assert main(["model", "model=org/name", "run=model", "backend=cpu_c"]) == 0
    first = next(each for each in trials(Path("model")) if each["workload"].startswith("softmax"))
    assert first["speedup"] == 3
    assert {entry.task for entry in library.entries()} == {"softmax", "gemm", "rmsnorm"}


def test_a_duel_outranks_an_old_figure(library):
    plant(1.25)
    (entry,) = library.entries()
    lucky = dataclasses.replace(entry.measurement, speedup=Speedup(5, 4.9, 5.1))
    library.offer(dataclasses.replace(entry, measurement=lucky))
    assert held(library) == {8: 5}
    search()
    assert held(library) == {8: 1.4}


def test_an_untimed_winner_is_not_kept(library, monkeypatch):
    plant(2)
    before = [path.read_bytes() for path in library.files()]
    measured = scripted_judge.Findings
    monkeypatch.setattr(scripted_judge, "Findings", lambda *given, **_: measured(*given))
    assert summary(search(rows="[4,8]"))["verdict"] == "untimed"
    assert [path.read_bytes() for path in library.files()] == before


def test_another_version_is_measured_again_before_load_believes_it(library, monkeypatch):
    change_device(monkeypatch, versions={"numpy": "1"})
    plant(3)
    assert runs_kernel(autoresearch.load("softmax"))
    change_device(monkeypatch, versions={"numpy": "2"})
    monkeypatch.setenv(VARIABLE, "off")
    with pytest.warns(UserWarning, match=r"numpy 1 \(now 2\)") as caught:
        assert not runs_kernel(autoresearch.load("softmax", library=library.path))
    assert caught[0].filename == __file__
    assert main(shlex.split(str(caught[0].message).partition("-m autoresearch")[2])) == 0
    assert runs_kernel(autoresearch.load("softmax", library=library.path))
    assert [entry.versions["numpy"] for entry in library.entries()] in (["1", "2"], ["2", "1"])


def test_load_runs_a_kernel_only_where_it_won(library, monkeypatch):
    assert not runs_kernel(autoresearch.load("softmax"))
    for rows, speed in {8: 2, 4: 1.001, 2: 0.5}.items():
        plant(speed, rows=rows)
    loaded = autoresearch.load(" Softmax ")
    assert [rows for rows in range(1, 9) if runs_kernel(loaded, X[:rows])] == [8]
    assert "2.000× the speed of NumPy" in loaded.explain(X)
    assert loaded.explain(X[:4]) == "NumPy: the library's kernel was not faster"
    for other in (X.astype(np.float64), np.ones((16, 8), np.float32).T):
        assert not runs_kernel(loaded, other)
        assert loaded.explain(other).startswith("NumPy: ")
    assert runs_kernel(autoresearch.load("softmax", rows=8, dtype=np.float32), X[:5])
    assert not runs_kernel(autoresearch.load("softmax", rows=4))
    assert not runs_kernel(autoresearch.load("softmax", library="off"))
    change_device(monkeypatch, name="another")
    assert not runs_kernel(autoresearch.load("softmax"))


def test_the_inputs_own_device_counts_and_not_the_machines_first(library, monkeypatch):
    class Placed(np.ndarray):
        device = None

    first, second = X.view(Placed), X.view(Placed)
    first.device, second.device = "card:0", "card:1"
    models = {"card:0": "another", "card:1": "scripted"}
    monkeypatch.setattr(CpuC, "device_name", lambda _, place: models[place])
    plant(3)
    change_device(monkeypatch, name="another")
    loaded = autoresearch.load("softmax")
    assert [runs_kernel(loaded, x) for x in (second, first)] == [True, False]


@pytest.mark.triton
def test_tensors_on_the_host_leave_the_card_alone(library, monkeypatch):
    """A forked loader of data may not touch it."""
    import torch

    plant(3)
    (entry,) = library.entries()
    library.offer(dataclasses.replace(entry, backend="cuda_triton"))
    monkeypatch.setattr(operation, "_device", lambda _: pytest.fail("it asked the card"))
    assert "measured on cpu" in autoresearch.load("softmax").explain(torch.ones(8, 16))


def test_a_tie_with_a_library_that_load_cannot_call_is_a_win_over_the_framework(library):
    plant(1)
    (entry,) = library.entries()
    peers = [Peer("NumPy", 300, Speedup(3, 2.9, 3.1))]
    tie = dataclasses.replace(entry.measurement, baseline="a compiler", peers=peers)
    library.offer(dataclasses.replace(entry, measurement=tie))
    assert runs_kernel(autoresearch.load("softmax"))


def test_load_gives_a_kernel_the_helpers_that_it_was_judged_with(library, monkeypatch):
    """As `load_inline`, where torch's own would launch on another stream."""
    line = "from math import tau"
    monkeypatch.setattr(CpuC, "helpers", {line: "tau = 'the stand-in'\n"})
    plant(3)
    (entry,) = library.entries()
    source = f"{line}\n{entry.exported}\nrun = lambda x: tau\n"
    library.offer(dataclasses.replace(entry, exported=source))
    assert autoresearch.load("softmax")(X) == "the stand-in"


def test_load_keeps_options_apart(library):
    Path("mine.py").write_text(kernel(2).replace("(x, gain)", "(x, b, gain, layout)"))
    sizes = ["task.m=4", "task.n=4", "task.k=4", "task.layout=linear"]
    assert main(["task=gemm", "backend=cpu_c", "start=mine.py", *sizes]) == 0
    a = np.arange(16, dtype=np.float32).reshape(4, 4)
    assert autoresearch.load("gemm", layout="linear")(a, a) is None
    np.testing.assert_array_equal(autoresearch.load("gemm")(a, a), a @ a)
    with_bias = autoresearch.load("gemm", layout="linear", bias=True)
    np.testing.assert_array_equal(with_bias(a, a, a[0]), a @ a.T + a[0])


OWN_TASK = """
import dataclasses

import numpy as np

from autoresearch.task import Expected
from autoresearch.tasks.softmax import Softmax


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scaled(Softmax):
    rows: int = 8
    cols: int = 16

    def reference(self, xp, x):
        return (Expected(FACTOR * x, xp.abs(x), 1),)


def baseline(x):
    return np.float32(FACTOR) * x


FACTOR = {}
"""


def own_task(name, factor, *words):
    Path(name).write_text(OWN_TASK.format(factor))
    return ["task=custom", f"task.path={name}", "backend=cpu_c", *words]


def test_a_custom_task_is_known_by_its_code(library, monkeypatch, capfd):
    monkeypatch.setattr("autoresearch.catalogue.shipped_kernels", lambda *_: [])
    change_device(monkeypatch, versions={"numpy": "1"})
    Path("mine.py").write_text(kernel(3))
    assert main(own_task("Twice, mine.py", 2, "start=mine.py", "task.library_calls=true")) == 0
    assert main(own_task("moved.py", "2  # The same code.", "run=again", "task.rows=4")) == 0
    assert speeds(Path("again")) == [3]
    assert main(own_task("other.py", 5)) == 2
    assert "no kernel" in capfd.readouterr().err
    twice, other = (autoresearch.load("custom", path=p) for p in ("Twice, mine.py", "other.py"))
    assert twice(X) is None
    np.testing.assert_array_equal(twice(X[:3]), 2 * X[:3])
    np.testing.assert_array_equal(other(X), 5 * X)
    with pytest.raises(UsageError, match="did you mean 'rows'"):
        autoresearch.load("custom", path="other.py", row=1)
    change_device(monkeypatch, versions={"numpy": "2"})
    with pytest.warns(UserWarning, match="measure it again") as caught:
        np.testing.assert_array_equal(autoresearch.load("custom", path="Twice, mine.py")(X), 2 * X)
    assert main(shlex.split(str(caught[0].message).partition("-m autoresearch")[2])) == 0
    assert autoresearch.load("custom", path="Twice, mine.py")(X) is None


def test_a_winner_of_a_task_that_cannot_judge_is_not_kept(library):
    Path("mine.py").write_text(kernel(3))
    assert main(own_task("zero.py", 0, "start=mine.py", "task.force=true")) == 0
    assert not library.files()
    assert main(["library", "task=custom"]) == 0


@pytest.mark.slow
@pytest.mark.triton
def test_load_takes_plain_pytorch():
    import torch

    loaded = autoresearch.load("custom", path=ROOT / "examples/gated_norm.py", dtype=torch.float32)
    x = torch.full((3, 8), 2.0)
    result, total = loaded(x, x, x, x[0], 0.0)
    torch.testing.assert_close((result, total), (x * torch.nn.functional.silu(x), 2 * x))


@pytest.mark.parametrize(
    ("call", "kind", "text"),
    [
        (lambda: autoresearch.load("gem"), UsageError, "did you mean 'gemm'"),
        (lambda: autoresearch.load("gemm", layot="linear"), UsageError, "did you mean 'layout'"),
        (lambda: autoresearch.load("gemm", m=0), UsageError, "m=0 is not a size"),
        (lambda: autoresearch.load("gemm", dtype="int3"), UsageError, "unknown dtype"),
        (lambda: autoresearch.load("rope", backend="cpu_c"), UsageError, "has no task rope"),
        (lambda: autoresearch.load("custom"), UsageError, "needs your file"),
        (lambda: autoresearch.load("custom", path="none.py"), UsageError, "is not a file"),
        (lambda: autoresearch.load("kernelbench"), UsageError, "by its file"),
        (lambda: autoresearch.load("gemm")(X), TypeError, r"takes \(a\[m,k\], b\[k,n\]\)"),
        (lambda: autoresearch.load("softmax")([1.0]), TypeError, "takes"),
    ],
)
def test_load_names_a_mistake(call, kind, text):
    with pytest.raises(kind, match=text):
        call()


def test_load_takes_every_shipped_task():
    for task in set(shipped.names("task")) - {"custom", "kernelbench"}:
        assert callable(autoresearch.load(task))


@pytest.mark.triton
def test_the_inputs_choose_the_backend():
    import torch

    result = autoresearch.load("softmax", dtype=torch.float16)(torch.nn.Parameter(torch.ones(2, 4)))
    assert torch.equal(result, torch.full((2, 4), 0.25))


def test_load_is_light():
    script = (
        "import sys, autoresearch; "
        "assert not [m for m in sys.modules if m.startswith('autoresearch.')]; "
        f"autoresearch.load('rmsnorm', library={str(STORED)!r}); "
        "heavy = {'hydra', 'torch', 'mlx', 'litellm', 'rich', 'matplotlib', 'filelock', 'numpy'}; "
        "assert not heavy & set(sys.modules), heavy & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], env=environment(), check=True)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda text: text[: len(text) // 2], "damaged"),
        (lambda text: b"", "damaged"),
        (lambda text: b"\xff\xfe" + text, "damaged"),
        (lambda text: text.replace(b"SPEED = 3", b"SPEED = 4"), "was edited"),
        (lambda text: b'{"format": 2, "entry": "of another kind"}', "newer autoresearch"),
    ],
)
def test_an_entry_that_cannot_be_read_is_passed_over(library, capfd, spoil, reason):
    plant(3)
    (path,) = library.files()
    path.write_bytes(spoil(path.read_bytes()))
    assert not runs_kernel(autoresearch.load("softmax"))
    assert main(["library"]) == 0
    assert reason in capfd.readouterr().out
    plant(2)
    assert held(library) == {8: 2}


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_library_is_still_read_and_only_warns(library, monkeypatch, code):
    plant(1.2)
    write = Path.write_bytes

    def failing(path, content):
        if path.parent != library.path:
            return write(path, content)
        write(path, content[:100])
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_bytes", failing)
    run = search()
    assert speeds(run)[0] == 1.2
    (warning,) = summary(run)["warnings"]
    assert f"cannot be changed ({os.strerror(code)})" in warning
    assert held(library) == {8: 1.2}


def test_a_file_in_the_librarys_place_only_warns(library):
    library.path.write_text("mine")
    assert "cannot be changed" in summary(search())["warnings"][0]


def test_it_can_be_seen_moved_turned_off_and_cleared(library, capfd):
    plant(3)
    moved = Path(shutil.move(library.path, "new, place=1"))
    (moved / "notes.json").write_text("mine")
    assert speeds(search(f"library={moved}"))[0] == 3
    assert speeds(search("library=OFF"))[0] == 1
    assert not library.path.exists()
    assert not Path("OFF").exists()
    capfd.readouterr()
    assert main(["library", f"library={moved}"]) == 0
    assert "softmax rows=8 cols=16 float32: faster: 3.000×" in capfd.readouterr().out
    for mistake in ("clear=yes please", "task=sofmax", "clean=true", "library=off"):
        assert main(["library", f"library={moved}", mistake]) == 2
    assert main(["library", f"library={moved}", "task=gemm", "clear=true"]) == 0
    assert Library(moved).files()
    assert main(["library", f"library={moved}", "clear=true"]) == 0
    assert [path.name for path in moved.glob("[!.]*")] == ["notes.json"]


def test_where_it_is_by_default(monkeypatch, tmp_path):
    monkeypatch.setenv(VARIABLE, "")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert Library.chosen().path == tmp_path / ".cache/autoresearch/library"
    assert Library.chosen("~/mine").path == tmp_path / "mine"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert Library.chosen().path == tmp_path / "autoresearch/library"


def test_tests_and_benchmarks_leave_the_users_library_alone():
    assert Library.chosen() is None
    for path in ROOT.glob("benchmarks/*.py"):
        if '"-m", "autoresearch"' in (text := path.read_text()):
            assert VARIABLE in text or "library=off" in text, path


WRITER = """
import dataclasses, itertools, sys
from pathlib import Path
from autoresearch.store.library import Library
from autoresearch.trial import Speedup
(entry,), own = Library(Path(sys.argv[1])).entries(), int(sys.argv[2])
for step in itertools.count():
    speed = 2 + 3 * step + own
    figures = dataclasses.replace(entry.measurement, speedup=Speedup(speed, speed, speed))
    mine = dataclasses.replace(entry, params={"n": speed}, measurement=figures)
    Library(Path("library")).offer(mine)
    Path(f"{own}.new").write_text(str(speed))
    Path(f"{own}.new").replace(f"{own}.offered")
"""


def test_concurrent_writers_that_are_killed_leave_the_best_whole(tmp_path):
    library, command = Library(tmp_path / "library"), [sys.executable, "-c", WRITER, STORED]
    writers = [subprocess.Popen([*command, own], cwd=tmp_path, env=environment()) for own in "012"]
    seen = [0]

    def watched():
        seen.extend(read_entry(path).params["n"] for path in library.files())
        return len(list(tmp_path.glob("*.offered"))) == 3 and len(set(seen)) > 5

    try:
        wait_until(watched)
    finally:
        for writer in writers:
            time.sleep(random.random() / 50)
            writer.kill()
            writer.wait()
    assert seen == sorted(seen)
    (entry,) = library.entries()
    assert entry.params["n"] >= max(int(path.read_text()) for path in tmp_path.glob("*.offered"))
    (library.path / f".{entry.file_name}.0.draft").touch()
    assert library.clear() == 1
    assert not list(library.path.glob(".*.draft"))


def test_format_1_still_opens(monkeypatch):
    (entry,) = Library(STORED).entries()
    assert [path.name for path in STORED.iterdir()] == [entry.file_name]
    device = Device(entry.device, True, 0, ["float32"], {}, entry.versions)
    monkeypatch.setattr(operation, "_device", lambda _: device)
    loaded, x = autoresearch.load("rmsnorm", library=STORED), np.full((128, 2048), 2, np.float32)
    assert loaded.explain(x, x[0], 0.0).startswith("vectorised.py")
    np.testing.assert_allclose(loaded(x, x[0], 0.0), x, rtol=1e-6)


def test_with_the_real_judge_an_old_entry_is_measured_again_and_then_loaded(tmp_path):
    """Its kernel, if contained, also cannot write to the library."""
    library = Library(tmp_path / "library")
    (entry,) = Library(STORED).entries()
    intruder = library.path / "intruder"
    opening = f'static void __attribute__((constructor)) o(void) {{ fopen("{intruder}", "w"); }}'
    source = entry.source.replace("#include", f"#include <stdio.h>\n{opening}\n#include", 1)
    library.offer(dataclasses.replace(entry, source=source, device="an older processor"))
    words = [*SMALL_RMSNORM, "task.rows=128", "task.cols=2048", "run=r", "budget.trials=1"]
    done = cli(*words, cwd=tmp_path, **{VARIABLE: str(library.path)})
    assert done.returncode == 0, done.stdout + done.stderr
    found = summary(tmp_path / "r")
    assert found["best"]["kernel"] == "vectorised.py (library)"
    assert found["best"]["params"] == entry.params
    assert not intruder.exists() or "no writes" in json.dumps(found["warnings"])
    loaded, x = autoresearch.load("rmsnorm", library=library.path), np.ones((128, 2048), np.float32)
    np.testing.assert_allclose(loaded(3 * x, x[0], 0.0), x, rtol=1e-6)
    assert ("(library)" in loaded.explain(x, x[0], 0.0)) == (found["verdict"] == "faster")
    assert intruder.exists() or found["verdict"] != "faster"  # Here it was not contained.


@pytest.mark.gpu
def test_on_a_card_a_program_gets_the_winner_and_can_capture_it(tmp_path):
    import torch

    words = ["task=softmax", "backend=cuda_triton", "budget.trials=3", f"library={tmp_path}/own"]
    done = cli(*words, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    softmax = autoresearch.load("softmax", library=tmp_path / "own")
    x = torch.randn(4096, 4096, dtype=torch.float16, device="cuda")
    assert "× the speed of" in softmax.explain(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        softmax(x)
    assert "aten::softmax" not in {event.name for event in profile.events()}
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = softmax(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(result, torch.softmax(x, -1), rtol=4e-3, atol=1e-6)
    assert torch.equal(softmax(x[:5]), torch.softmax(x[:5], -1))
