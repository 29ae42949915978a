import ast
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

import autoresearch
from autoresearch.cli import config
from autoresearch.errors import UsageError

from .support import ROOT, SMALL_RMSNORM, environment, summary


def test_import_contracts():
    lint = "from importlinter.cli import lint_imports; exit(lint_imports(no_cache=True))"
    done = subprocess.run([sys.executable, "-c", lint], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_backends_and_tasks_load_no_second_copy_of_themselves():
    for path in (*ROOT.glob("backends/**/*.py"), *ROOT.glob("tasks/*.py")):
        assert not re.search(r"^\s*(from|import) (backends|tasks)\b", path.read_text(), re.M), path


def test_the_engine_knows_no_backend_by_name():
    names = re.compile("|".join(rf"\b{name}\b" for name in config.choices("backend")))
    for path in ROOT.glob("autoresearch/**/*.py"):
        assert not names.search(path.read_text()), path
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Compare) and "backend.name" in ast.unparse(node):
                sides = (node.left, *node.comparators)
                assert not any(isinstance(side, ast.Constant) for side in sides), path


@pytest.mark.parametrize("backend", ["cuda_triton", "metal_mlx"])
def test_the_parent_loads_no_framework(tmp_path, backend):
    script = (
        "import sys; from autoresearch.cli.main import main; "
        f"status = main(['task=gemm', 'backend={backend}', 'task.m=1000000000']); "
        "print(status, {'torch', 'triton', 'mlx'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == "2 set()", done.stderr


def test_the_wheel_holds_everything_under_one_name_and_searches(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "runs", "build")
    )
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
        held = {name for name in wheel.namelist() if ".dist-info" not in name}
    assert held == {
        f"autoresearch/{path.relative_to(source).as_posix().removeprefix('autoresearch/')}"
        for folder in ("autoresearch", "backends", "conf", "tasks")
        for path in (source / folder).rglob("*.*")
        if "__pycache__" not in path.parts
    }
    command = [sys.executable, "-m", "autoresearch", *SMALL_RMSNORM, "budget.trials=1", "run=r"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, check=True)
    assert summary(tmp_path / "r")["best"]["time_us"] > 0


@pytest.mark.parametrize(
    ("lines", "also"),
    [
        (["task=gem", "task=gemm backend=cuda"], {"autoresearch.cli.job", "jinja2"}),
        (
            ["task=gemm task.m=-1", "-m task=gemm,sofmax", "check task=gemm kernel=no"]
            + [f"{name} run=no" for name in ("brief", "submit", "report", "export", "model")],
            set(),
        ),
    ],
)
def test_a_usage_error_waits_for_no_large_library(tmp_path, lines, also):
    """They would take it past a second."""
    large = {"array_api_compat", "gguf", "litellm", "matplotlib", "mlx", "torch", *also}
    script = (
        "import sys; from autoresearch.cli.main import main; "
        f"statuses = {{main(line.split()) for line in {lines}}}; "
        f"print(statuses, {large} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == "{2} set()", done.stderr


def test_importing_the_package_is_light(tmp_path):
    script = "import sys, autoresearch; print([m for m in sys.modules if 'autoresearch.' in m])"
    command = [sys.executable, "-c", script]
    assert subprocess.check_output(command, env=environment(), text=True) == "[]\n"
    with pytest.raises(UsageError, match="holds no run"):
        autoresearch.apply(object(), tmp_path)
