"""Sweeps in this process, with the scripted judge."""

import re
import shlex
import shutil
from importlib.util import find_spec

import pytest
import yaml

from autoresearch.cli.main import main
from autoresearch.store.sweep import read_sweep

from . import scripted_judge
from .scripted_judge import kernel
from .scripted_model import script_models
from .support import ROOT, SMALL_RMSNORM, cli, summary
from .test_library import OWN_TASK

pytestmark = pytest.mark.usefixtures("scripted_search")
BASE = ["-m", "task=rmsnorm", "backend=cpu_c", "run=s"]
OPTUNA = [*BASE, "hydra/sweeper=optuna"]
HAS_OPTUNA = find_spec("hydra_plugins") and find_spec("hydra_plugins.hydra_optuna_sweeper")
needs_optuna = pytest.mark.skipif(not HAS_OPTUNA, reason="needs the optuna extra")


@pytest.fixture
def opened(tmp_path, monkeypatch):
    """The workload of each search that was started. `k.py` is a kernel with a speedup of 2."""
    (tmp_path / "k.py").write_text(kernel(1, gains=(1, 2, 0.5)))
    seen = []
    monkeypatch.setattr(scripted_judge.Lab, "admit", lambda _, workload: seen.append(workload))
    return seen


def interrupt_at(monkeypatch, opened, count):
    def admit(_, workload):
        opened.append(workload)
        if len(opened) == count:
            raise KeyboardInterrupt

    monkeypatch.setattr(scripted_judge.Lab, "admit", admit)


def states(folder):
    return [str(job.state) for job in read_sweep(folder).jobs]


def test_failed_jobs_are_recorded_and_end_nothing(tmp_path, opened, capfd):
    words = ["-m", "task=softmax,rmsnorm", "backend=cpu_c", "task.rows=0,8", "task.cols=64"]
    assert main([*words, "start=k.py", "run=a b,${c}"]) == 1
    assert "2 of 4 jobs done" in capfd.readouterr().out
    sweep = read_sweep(tmp_path / "a b,${c}")
    assert sweep.varied == ["task", "task.rows"]
    assert [job.objective for job in sweep.jobs] == [None, 2, None, 2]
    assert "task.rows=0 is not a size" in sweep.jobs[0].message
    assert [each.label for each in opened] == [
        f"{task} rows=8 cols=64 float32" for task in ("softmax", "rmsnorm")
    ]
    assert {path.name for path in tmp_path.iterdir()} == {"a b,${c}", "k.py"}


def test_an_interrupted_sweep_does_only_what_is_left(tmp_path, opened, monkeypatch, capfd):
    interrupt_at(monkeypatch, opened, 2)
    assert main([*BASE[:-1], "start=k.py", "task.rows=1,2,3", "budget.trials=1"]) == 130
    (folder,) = (tmp_path / "runs").iterdir()
    assert states(folder) == ["done", "interrupted", "pending"]
    again = shlex.split(capfd.readouterr().out.partition("To go on: python -m autoresearch")[2])
    assert main(again) == 0
    assert [each.rows for each in opened] == [1, 2, 2, 3]
    assert main([f"run={folder}"]) == 2
    assert shlex.join(again) in capfd.readouterr().err
    assert main([*again, "budget.trials=2"]) == 0
    sweep = read_sweep(folder)
    assert [summary(sweep.folder(job))["trials"] for job in sweep.jobs] == [2, 2, 2]


@pytest.mark.parametrize("file", ["sweep.json", "*/job.json", "*/summary.json"])
def test_the_same_command_mends_a_record_that_a_crash_has_emptied(tmp_path, opened, file):
    words = [*BASE, "start=k.py", "seed=0,1", "budget.trials=2"]
    assert main(words) == 0
    table = (tmp_path / "s/results.tsv").read_text()
    next((tmp_path / "s").glob(file)).write_text("")
    assert main(words) == 0
    assert (tmp_path / "s/results.tsv").read_text() == table


def test_a_copy_of_a_job_is_no_seed_and_a_foreign_file_no_job(tmp_path, opened, capfd):
    assert main([*BASE, "start=k.py", "seed=0"]) == 0
    (job,) = (tmp_path / "s").glob("*/job.json")
    shutil.copytree(job.parent, tmp_path / "s/backup")
    (tmp_path / "s/notes").mkdir()
    (tmp_path / "s/notes/job.json").write_text("{}")
    assert main(["report", "run=s"]) == 0
    shown = capfd.readouterr().out
    assert "backup is passed over" in shown
    assert "notes is passed over" in shown
    assert states(tmp_path / "s") == ["done"]
    shutil.rmtree(job.parent)
    job.parent.touch()
    assert main([*BASE, "start=k.py", "seed=0"]) == 2


def test_a_sweep_goes_on_after_it_has_moved_with_its_files(tmp_path, opened, monkeypatch):
    (tmp_path / "old").mkdir()
    shutil.move("k.py", "old")
    monkeypatch.chdir("old")
    assert main([*BASE, "start=k.py", "seed=0"]) == 0
    monkeypatch.chdir(shutil.move(tmp_path / "old", tmp_path / "new"))
    assert main([*BASE, "start=k.py", "seed=0,1"]) == 0
    assert len(opened) == 2
    assert read_sweep(tmp_path / "new/s").varied == ["seed"]


def test_jobs_that_never_began_leave_with_their_command(tmp_path, opened, monkeypatch):
    interrupt_at(monkeypatch, opened, 1)
    main([*BASE, "start=k.py", "task.rows=1,2"])
    assert main([*BASE, "start=k.py", "task.rows=3"]) == 0
    assert [job.settings["task.rows"] for job in read_sweep(tmp_path / "s").jobs] == ["1", "3"]


def test_paths_are_literal_and_patterns_in_natural_order(tmp_path, opened):
    names = {"1_a,b=${c}.py": 1.5, f"2_it's {'語' * 70}.py": 2.5, "10_[x].py": 3.5}
    (tmp_path / "level 1").mkdir()
    for name, speed in names.items():
        (tmp_path / "level 1" / name).write_text(kernel(speed))
    (tmp_path / "10_[x].py").write_text(kernel(1, fault="full"))
    assert main([*BASE, "start=level 1/*.py", "start=10_[x].py"]) == 1
    jobs = read_sweep(tmp_path / "s").jobs
    assert [job.objective for job in jobs] == [*map(pytest.approx, names.values()), None]
    assert jobs[0].settings["start"] == str(tmp_path / "level 1/1_a,b=${c}.py")
    assert jobs[3].message == "no correct kernel was found"


def test_a_list_of_shapes_is_one_job_and_hyperparameters_are_swept(tmp_path, opened):
    assert main([*BASE, "start=k.py", "task.rows=[1,2]", "search.exploration=0.5,2"]) == 0
    sweep = read_sweep(tmp_path / "s")
    stored = [yaml.safe_load((sweep.folder(job) / "config.yaml").read_text()) for job in sweep.jobs]
    assert [each["search"]["exploration"] for each in stored] == [0.5, 2]
    assert [job.objective for job in sweep.jobs] == [2, 2]


def test_the_users_own_options_of_a_group(tmp_path, opened):
    (tmp_path / "mine/search").mkdir(parents=True)
    (tmp_path / "mine/search/greedy.yaml").write_text("defaults: [default, _self_]\nexploration: 1")
    assert main([*BASE, "start=k.py", "--config-dir", "mine", "search=default,greedy"]) == 0
    sweep = read_sweep(tmp_path / "s")
    stored = [yaml.safe_load((sweep.folder(job) / "config.yaml").read_text()) for job in sweep.jobs]
    assert [each["search"]["exploration"] for each in stored] == [1.5, 1]


def test_an_edited_option_reopens_a_job(tmp_path, opened):
    option = tmp_path / "mine/budget/brief.yaml"
    option.parent.mkdir(parents=True)
    command = [*BASE, "start=k.py", "--config-dir", "mine", "budget=brief", "seed=0"]
    for trials, searches in ((1, 1), (1, 1), (2, 2)):
        option.write_text(f"defaults: [default, _self_]\ntrials: {trials}")
        assert main(command) == 0
        assert len(opened) == searches


def test_custom_tasks_and_their_own_sizes(tmp_path, opened):
    (tmp_path / "1, good.py").write_text(OWN_TASK.format(2))
    (tmp_path / "2.py").write_text("def (")
    words = ["-m", "task=custom", "task.path=[12]*.py", "task.rows=2,3", "start=k.py", "run=s"]
    assert main(words) == 1
    assert [each.rows for each in opened] == [2, 3]
    jobs = read_sweep(tmp_path / "s").jobs
    assert ["syntax error" in job.message for job in jobs] == [False, True] * 2
    (tmp_path / "1, good.py").write_text(OWN_TASK.format(3))
    main(words)
    assert "as it was before" in read_sweep(tmp_path / "s").jobs[0].message


def test_whole_models(tmp_path, monkeypatch):
    script_models(monkeypatch)
    monkeypatch.setattr(scripted_judge, "speed_of", lambda _: 2)
    words = ["model=org/a", "model=org/b", "model.batch=2", "budget.trials=4", "run=s"]
    assert main(["-m", "model", "backend=cpu_c", *words]) == 0
    sweep = read_sweep(tmp_path / "s")
    assert sweep.varied == ["model"]
    for job in sweep.jobs:
        assert job.objective == pytest.approx(summary(sweep.folder(job))["best"]["speedup"])


def test_the_jobs_are_compared_over_their_seeds(tmp_path, opened, monkeypatch, capfd):
    speeds = {1: [1, 4], 2: [3, 3]}

    def speed_of(candidate):
        return speeds[opened[-1].rows][(len(opened) - 1) % 2]

    monkeypatch.setattr(scripted_judge, "speed_of", speed_of)
    assert main([*BASE, "start=k.py", "budget.trials=1", "task.rows=1,2", "seed=0,1"]) == 0
    shown = (capfd.readouterr().out, (tmp_path / "s/report.html").read_text())
    assert all("task.rows=2 has the highest" in each for each in shown)
    table = [line.split("\t")[:5] for line in (tmp_path / "s/results.tsv").read_text().splitlines()]
    assert table[1:] == [["2", "2", *["3.000"] * 3], ["1", "2", "2.000", "1.000", "4.000"]]


def test_a_fault_of_ours_fails_one_job(tmp_path, opened, monkeypatch):
    monkeypatch.setattr(scripted_judge.Lab, "admit", lambda _, workload: 1 / (workload.rows - 1))
    assert main([*BASE, "start=k.py", "task.rows=1,2"]) == 1
    assert states(tmp_path / "s") == ["failed", "done"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-m seed=0,1", "name the tasks"),
        ("-m task=gemm task.mm=1,2", "did you mean 'task.m'"),
        ("-m task=gemm start=a.py,b.py", "write start=a.py start=b.py"),
        ("-m task=gemm start=*.py", "matches no file"),
        ("-m task=gemm search.exploration=interval(1,2)", "add hydra/sweeper=optuna"),
        ("-m task=gemm hydra/launcher=basik", "did you mean 'basic'"),
        ("task=gemm hydra/launcher=joblib", "add -m"),
        ("-m model seed=0,1", "name the models"),
        ("-m check task=gemm", "not check"),
        ("-m task=gemm --cfg job", "leave out -m"),
    ],
)
def test_bad_usage(tmp_path, capfd, line, message):
    assert main(line.split()) == 2
    (error,) = capfd.readouterr().err.splitlines()
    assert message in error
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("group", "name", "extra"),
    [
        ("launcher", "joblib", "joblib"),
        ("launcher", "submitit_slurm", "submitit"),
        ("sweeper", "optuna", "optuna"),
    ],
)
def test_a_missing_plugin_names_its_extra(monkeypatch, capfd, group, name, extra):
    from hydra.core.config_store import ConfigStore
    from hydra.core.plugins import Plugins

    Plugins.instance()
    monkeypatch.delitem(ConfigStore.instance().repo["hydra"][group], f"{name}.yaml", raising=False)
    assert main([*BASE, f"hydra/{group}={name}"]) == 2
    assert f"pip install 'autoresearch[{extra}]'" in capfd.readouterr().err


@pytest.mark.skipif(not find_spec("submitit"), reason="needs the submitit extra")
def test_a_folder_that_submitit_would_rename_is_refused(capfd):
    assert main([*BASE, "hydra/launcher=submitit_local", "run=100%tuned"]) == 2
    assert "would rewrite the %" in capfd.readouterr().err


@needs_optuna
def test_optuna_maximises_past_failures_and_resumes(tmp_path, opened, monkeypatch):
    def speed_of(candidate):
        return 3 - abs(opened[-1].rows - 6) / 4

    monkeypatch.setattr(scripted_judge, "speed_of", speed_of)
    words = [*OPTUNA, "start=k.py", "budget.trials=1", "task.rows=range(-3,9)"]
    words += ["hydra.sweeper.n_trials=10", "hydra.sweeper.sampler.n_startup_trials=5"]
    interrupt_at(monkeypatch, opened, 3)
    assert main(words) == 130
    assert main(words) == 1
    rows = [each.rows for each in opened]
    assert rows[2] == rows[3]
    assert len(set(rows)) == len(rows) - 1
    jobs = read_sweep(tmp_path / "s").jobs
    assert {str(job.state) for job in jobs} == {"done", "failed"}
    found = yaml.safe_load((tmp_path / "s/optimization_results.yaml").read_text())
    assert found["best_value"] == max(job.objective or 0 for job in jobs) > 2
    main(words)
    assert len(opened) == len(rows)


MANUAL = (ROOT / "docs/sweeps.md").read_text().replace("\\\n", "")


@pytest.mark.slow
@pytest.mark.parametrize("line", re.findall(r"(?m)^python -m autoresearch (.*)", MANUAL))
def test_the_manuals_commands(tmp_path, monkeypatch, line):
    """Without their launchers, since a test must never reach a real cluster."""
    if "optuna" in line and not HAS_OPTUNA:
        pytest.skip("needs the optuna extra")
    monkeypatch.setattr(scripted_judge, "speed_of", lambda _: 2)
    words = [word for word in shlex.split(line) if not re.match("hydra.launcher|budget", word)]
    assert main([*words, "budget.trials=1"]) == 0
    (folder,) = (tmp_path / "sweeps").iterdir()
    assert {job.objective for job in read_sweep(folder).jobs} == {2}


@pytest.mark.slow
def test_a_sweep_with_the_real_judge(tmp_path):
    done = cli("-m", *SMALL_RMSNORM, "seed=0,1", "budget.trials=1", "run=s", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    sweep = read_sweep(tmp_path / "s")
    speedups = [summary(sweep.folder(job))["best"]["speedup"] for job in sweep.jobs]
    assert [job.objective for job in sweep.jobs] == pytest.approx(speedups)
