import re

import pytest

from autoresearch.cli import config

from .support import ROOT, cli

TRITON, C = re.findall(r"```python\n(.*?)```", (ROOT / "docs/kernels.md").read_text(), re.S)


@pytest.mark.parametrize(
    ("source", "settings"),
    [
        pytest.param(
            TRITON, "task=softmax backend=cuda_triton task.rows=8", marks=pytest.mark.triton
        ),
        (C, "task=gemm backend=cpu_c task.m=64 task.n=64 task.k=64"),
    ],
    ids=["triton", "c"],
)
def test_the_manuals_kernels_are_correct(tmp_path, source, settings):
    (tmp_path / "mine.py").write_text(source)
    done = cli("check", *settings.split(), "kernel=mine.py", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_key_is_in_the_manual():
    pages = ("searching", "language-models", "whole-models")
    manual = "".join((ROOT / f"docs/{page}.md").read_text() for page in pages)
    for group in ("budget", "search", "judge", "llm", "model"):
        for key in config.choices(group)["default"]:
            assert f"`{group}.{key}`" in manual
