"""The manual's commands: all are read as the command line reads them, and most are run."""

import re
import shlex

import pytest

from autoresearch.cli import config
from autoresearch.cli.arguments import key_of, parse
from autoresearch.cli.launch import launch

from . import gguf_files
from .support import ROOT, cli

PAGES = [ROOT / "README.md", ROOT / "program.md", *sorted(ROOT.glob("docs/*.md"))]
# What a command needs that a test does not have.
CANNOT_RUN = {
    r"\bllm[.=]": "a language model",
    r"HuggingFaceTB|runs/smol": "a download and a GPU",
    r"llama\.cpp": "a llama.cpp checkout",
    r"backend=cpu_cpp$": "the example installed",
    r"KernelBench|kernelbench": "KernelBench's problems",
    r"^-m |^replay=": "minutes; test_sweeps.py and test_rewriting.py run these",
}
NOT_FOR_CPU_C = r"quant_matmul|bf16"
_C = "list task={} backend=cpu_c kernel={} > mine.py"
_TRITON = "list task=softmax backend=cuda_triton kernel=streaming.py > mine.py"
# What makes the files and runs that a page takes for granted.
GRANTED = {
    "README": [_TRITON],
    "agents": [_C.format("gemm", "packed.py"), "task=gemm backend=cpu_c task.m=128 run=runs/thin"],
    "export": ["task=rmsnorm backend=cuda_triton run=runs/mine"],
    "gguf": ["model model=FILE.gguf run=runs/NAME"],
    "kernels": [_TRITON],
    "report": ["task=rmsnorm run=runs/NAME"],
    "searching": [_C.format("softmax", "vectorised.py"), "task=rmsnorm run=runs/NAME"],
}


def commands(page):
    """Each one's words, after `python -m autoresearch`."""
    blocks = re.findall(r"^```\w*\n(.*?)^```", page.read_text(), re.S | re.M)
    lines = "".join(blocks).replace("\\\n", "")
    found = re.findall(r"python -m autoresearch (.*)", lines)
    return [shlex.split(line, comments=True) for line in found]


def runnable(page):
    return [each for each in commands(page) if not re.search("|".join(CANNOT_RUN), " ".join(each))]


def name(page):
    return page.stem


@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=name)
def test_commands_name_real_keys(page):
    for words in commands(page):
        arguments = parse(on_its_backend(words[: words.index(">")] if ">" in words else words))
        needs_files = arguments.has("task.path") or "task=kernelbench" in words or arguments.flags
        if arguments.command in ("search", "check") and arguments.has("task") and not needs_files:
            overrides = [each for each in arguments.overrides if key_of(each) != "backend.ggml"]
            launch(lambda values, _: config.build(values), [], config.with_backend(overrides))


def on_its_backend(words):
    needs_card = re.search(NOT_FOR_CPU_C, " ".join(words)) and not parse(words).has("backend")
    return [*words, "backend=cuda_triton"] if needs_card else words


def run(words, folder):
    words, output = (words[:-2], words[-1]) if ">" in words else (words, None)
    arguments = parse(words)
    if arguments.command in ("search", "model") and not arguments.plan:
        words = [*words, f"budget.trials={9 if arguments.tokens else 3}"]  # One for each shape.
    done = cli(*on_its_backend(words), cwd=folder, AUTORESEARCH_LIBRARY=str(folder / "library"))
    assert done.returncode == 0, (words, done.stdout, done.stderr)
    if output:
        (folder / output).write_text(done.stdout)


@pytest.mark.slow
@pytest.mark.no_gpu
@pytest.mark.parametrize("page", list(filter(runnable, PAGES)), ids=name)
def test_commands_run(page, tmp_path):
    for linked in ("examples", "tests"):
        (tmp_path / linked).symlink_to(ROOT / linked)
    gguf_files.write(tmp_path / "FILE.gguf")
    for words in [*map(shlex.split, GRANTED.get(page.stem, ())), *runnable(page)]:
        run(words, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in anchors, f"{path}#{anchor}"
