"""Bad input gets one line and exit status 2, and leaves nothing behind."""

import pytest

from autoresearch.cli import config
from autoresearch.cli.arguments import literal
from autoresearch.cli.launch import launch
from autoresearch.cli.main import main
from autoresearch.errors import UsageError
from autoresearch.settings import Budget
from autoresearch.tasks.gemm import Gemm

from .support import ROOT

CPU = "task=gemm backend=cpu_c "


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("task=gem", "did you mean 'gemm'"),
        ("task=gemm backend=cuda", "did you mean 'cuda_triton'"),
        ("-m task=gemm,sofmax", "did you mean 'softmax'"),
        ("backend=cpu_c", "name a task"),
        ("run=nowhere", "holds no run"),
        ("chek task=gemm", "did you mean 'check'"),
        ("tsk=gemm", "unknown key 'tsk': did you mean 'task'"),
        ("check Task=gemm kernel=k.py", "unknown key 'Task': did you mean 'task'"),
        ("gemm", "unknown command 'gemm' (choices"),
        ("--task gemm", "unknown flag"),
        (CPU + "task.m=0", "task.m=0 is not a size"),
        (CPU + "task.k=-4", "task.k=-4 is not a size"),
        ("task=rope backend=cpu_c task.head_dim=7", "task.head_dim=7 must be a multiple of 2"),
        ("task=attention backend=cpu_c task.heads=6 task.kv_heads=4", "of task.kv_heads=4"),
        ("task=reduce backend=cpu_c task.op=mx", "did you mean 'max'"),
        ("task=attention backend=cpu_c", "cpu_c has no task attention, only gemm, rmsnorm"),
        (CPU + "task.m=1.5", "task.m: "),
        (CPU + "task.m=big", "task.m: "),
        (CPU + "task.m=null", "task.m: "),
        (CPU + "task.m=1,2", "add -m"),
        (CPU + "task.m=[", "cannot read 'task.m=['"),
        (CPU + "task.m=[1, 16]", "put a list that has spaces in quotes"),
        (CPU + "task.m=[]", "lists no size"),
        (CPU + "task.m=[1,0]", "task.m=0 is not a size"),
        (CPU + "task.dtype=[fp16,bf16]", "sweep with -m task.dtype=fp16,bf16"),
        (CPU + "task.shapes=[m:1,m:2]", "the shell takes the braces away"),
        (CPU + "task.shapes=[{m=1}]", "write shapes as in"),
        (CPU + "task.shapes=[{m:1},{rows:1}]", "shape 2 of task.shapes has 'rows'"),
        (CPU + "task.shapes=[{m:1}] task.m=[2,3]", "leave out task.m"),
        (CPU + "shapes=[{m:1}]", "did you mean 'task.shapes'"),
        (CPU + "task.m=[1,2,3] budget.trials=2", "give at least 3"),
        (CPU + " ".join(f"task.{size}=[1,2,3,4,5]" for size in "mnk"), "at most 64 shapes"),
        (CPU + "task.m=${nothing}", "nothing"),
        (CPU + "task.rows=4", "unknown key 'task.rows'"),
        (CPU + "+task.rows=4", "unknown key 'task.rows'"),
        (CPU + "budget.minute=4", "did you mean 'budget.minutes'"),
        (CPU + "budget.minutes=0", "must be a number above zero"),
        (CPU + "budget=5", "set one of budget.build_minutes, budget.minutes"),
        (CPU + "judge.call_seconds=1e30", "under 1e9"),
        (CPU + "judge.memory_gb=0.01", "a worker has too little memory"),
        (CPU + "hydra.mode=MULTIRUN", "give -m to sweep"),
        ("-m task=gemm,softmax task.m=8", "not every choice has the key task.m"),
        (CPU + "seed=x", "whole number"),
        (CPU + "task.layout=lineer", "did you mean 'linear'"),
        (CPU + "task.dtype=float17", "did you mean 'float16'"),
        (CPU + "task.dtype=bf16", "cpu_c has no bfloat16"),
        (CPU + "task.m=2000000 task.n=2000000", "cannot fit in memory"),
        (CPU + "run=/proc/nothing", "cannot write to /proc/nothing"),
        (CPU + "-m run=/proc/nothing", "cannot write to /proc/nothing"),
        (CPU + "start=missing.py", "cannot read the kernel file missing.py"),
        (CPU + "kernel=k.py", "kernel= belongs to check"),
        ("task=gemm backend=cuda_triton backend.arch=sm91", "did you mean 'sm90'"),
        ("check task=gemm", "check needs a task and a file"),
        ("check task=gemm backend=cpu_c kernel=.", "cannot read the kernel file"),
    ],
)
def test_bad_usage(line, message, capfd, tmp_path):
    assert main(line.split()) == 2
    (error,) = capfd.readouterr().err.splitlines()
    assert error.startswith("error: ")
    assert message in error
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (CPU + "task.dtype=fp16", "cpu_c has no float16: use task.dtype=float32"),
        ("task=quant_matmul backend=cuda_triton backend.ggml=. task.dtype=fp16", "are float32"),
    ],
)
def test_a_backend_objects_before_its_device_is_asked(line, message):
    with pytest.raises(UsageError, match=message):
        launch(lambda values, _: config.build(values), [], line.split())


@pytest.mark.no_gpu
def test_a_kernel_for_another_backend_is_pointed_there(capfd):
    kernel = ROOT / "backends/cuda_triton/kernels/gemm/tiled.py"
    assert main(["check", "task=gemm", f"kernel={kernel}"]) == 2
    assert "add backend=cuda_triton" in capfd.readouterr().err


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_a_missing_compiler_is_named(monkeypatch, capfd, compiler):
    monkeypatch.setenv("CC", compiler)
    assert main(CPU.split()) == 2
    assert f"no working C compiler ({compiler})" in capfd.readouterr().err


def test_files_that_are_not_a_run_are_never_replaced(tmp_path, capfd):
    (tmp_path / "best.py").write_text("mine")
    assert main([*CPU.split(), "run=."]) == 2
    assert "holds best.py but is no run" in capfd.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("spelling", "dtype"),
    [("fp16", "float16"), ("FP16", "float16"), ("half", "float16"), ("bf16", "bfloat16")],
)
def test_dtype_spellings(spelling, dtype):
    assert Gemm(m=1, n=1, k=1, dtype=spelling).dtype == dtype


@pytest.mark.parametrize("text", ["a b,c=d", "${x}", "it's", "a\\", "a\\'b\\${x}", "größe"])
def test_hydra_takes_a_quoted_path_literally(text):
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from omegaconf import OmegaConf

    (override,) = OverridesParser.create().parse_overrides([f"key={literal(text)}"])
    assert OmegaConf.create({"key": override.value()}).key == text


def test_a_users_own_option_may_leave_keys_out(tmp_path):
    own_option(tmp_path, "budget/night.yaml", b"\xef\xbb\xbfminutes: 480\r\n")
    built = []
    overrides = [*CPU.split(), "budget=night"]
    launch(lambda values, _: built.append(config.build(values)), ["-cd", str(tmp_path)], overrides)
    assert built[0].budget == Budget(minutes=480, trials=None)


def own_option(folder, name, content):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content)


@pytest.mark.parametrize("typed", ["Llama", "llama", "LLAMA\r"])
def test_a_users_own_task_is_found_in_any_case_and_under_the_home_folder(
    tmp_path, monkeypatch, capfd, typed
):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    own_option(tmp_path / "home/mine", "task/Llama.yaml", b"defaults: [gemm, _self_]\nm: 4321\n")
    assert main(["--config-dir=~/mine", "--cfg", "job", "backend=cpu_c", f"task={typed}"]) == 0
    assert "m: 4321" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("night.yml", b"minutes: 1", "must end in .yaml"),
        ("NIGHT.YAML", b"minutes: 1", "must end in .yaml"),
        ("night.yaml", "minutes: 1".encode("utf-16"), "is not UTF-8"),
        ("night.yaml", "# @package _global_\r\nseed: 1".encode("utf-8-sig"), "without BOM"),
        ("night.yaml", b"---\n# @package _global_\nseed: 1", "make it the first line"),
        ("night.yaml", b"# Mine.\n# @package _global_\nseed: 1", "make it the first line"),
    ],
)
def test_a_users_own_option_that_hydra_misreads_is_named(tmp_path, capfd, name, content, cause):
    own_option(tmp_path, f"budget/{name}", content)
    assert main([*CPU.split(), "budget=night", "-cd", str(tmp_path)]) == 2
    error = capfd.readouterr().err
    assert f"budget/{name}" in error
    assert cause in error


def test_a_users_own_option_may_set_any_group(tmp_path, capfd):
    own_option(tmp_path, "night/long.yaml", b"\r\n# @package _global_\r\n# Mine.\r\nseed: 7\r\n")
    assert main([*CPU.split(), "+night=long", "-cd", str(tmp_path), "--cfg", "job"]) == 0
    assert "\nseed: 7" in capfd.readouterr().out


def test_a_script_with_crlf_names_the_same_folder(capfd):
    assert main(["brief", "run=absent\r"]) == main(["brief", "run=absent", "\r"]) == 2
    assert capfd.readouterr().err.count("error: absent holds no run") == 2


def test_help_and_list_teach(capfd):
    assert main(["--help"]) == main(["list"]) == 0
    output = capfd.readouterr().out
    assert "python -m autoresearch task=gemm" in output
    assert "task=rmsnorm: run(x[rows,cols], weight[cols], eps)" in output
    assert "persistent_tma.py" in output
