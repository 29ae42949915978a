import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autoresearch.backends.cuda_triton.backend import CudaTriton
from autoresearch.errors import Rejection
from autoresearch.judge.screen import screen
from autoresearch.kernel import MAX_BYTES, Kernel, read_source
from autoresearch.tasks.gemm import Gemm

RUN = "def run(x, **params):\n    return x\n"
names = st.from_regex(r"[a-z][a-z0-9_]{0,8}", fullmatch=True)
values = st.one_of(st.none(), st.integers(), st.floats(-1e9, 1e9), st.text(max_size=6))


@given(st.dictionaries(names, st.lists(values, min_size=1, max_size=5, unique=True), max_size=5))
def test_any_literal_space_is_read_without_running_the_file(space):
    kernel = Kernel.parse("k.py", f"raise SystemExit\nSPACE = {space!r}\n{RUN}")
    assert kernel.space == space
    assert kernel.defaults == {name: choices[0] for name, choices in space.items()}


@given(st.text(alphabet="{}[]()\"':,*-+.ab01e \n\\\0", max_size=16))
def test_any_other_space_is_read_or_refused_with_a_line(text):
    try:
        outcome = Kernel.parse("k.py", f"SPACE = {{'a': {text}}}\n{RUN}").space
    except Rejection as failure:
        outcome = failure.message
    assert outcome["a"] if isinstance(outcome, dict) else outcome.startswith("k.py, line ")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1\ndef run(:\n", "line 2: syntax error"),
        ("x = 1\n# \0\n", "line 2: syntax error: a NUL byte"),
        ("x = 1\nreturn x\n", "line 2: syntax error"),
        ("x = 1\ndef go(x): ...\n", "line 2: the file ends with no top-level `def run"),
        (f"{RUN}SPACE = dict(a=[1])\n", "line 3: SPACE must be a literal dict"),
        (f"{RUN}SPACE = {{\n'a': [1],\n'b': range(3)}}\n", "line 5: SPACE['b'] must be written"),
        (f"{RUN}SPACE = {{'a': []}}\n", "line 3: SPACE['a'] must be a list of choices"),
        (f"{RUN}SPACE = {{'a': 4}}\n", "line 3: SPACE['a'] must be a list of choices"),
        (f"{RUN}SPACE = {{'a': [[1]]}}\n", "line 3: SPACE['a'] may hold only"),
        (f"{RUN}SPACE = {{'a': [1e999]}}\n", "line 3: SPACE['a'] may hold only"),
        (f"{RUN}SPACE = {{1: [1]}}\n", "line 3: each key of SPACE"),
        (f"{RUN}SPACE = {{'a': [1], 'a': [2]}}\n", "line 3: SPACE has 'a' twice"),
        (f"{RUN}space = {{'a': [1]}}\n", "line 3: nothing reads `space`: write `SPACE`"),
        (f"{RUN}Built_In = {{}}\n", "line 3: nothing reads `Built_In`: write `BUILT_IN`"),
        (f"{RUN}def Supports(c, p): ...\n", "line 3: nothing reads `Supports`: write `supports`"),
        ("def Run(x): ...\n", "line 1: nothing reads `Run`: write `run`"),
    ],
)
def test_a_malformed_file_gets_its_line(source, message):
    with pytest.raises(Rejection) as caught:
        Kernel.parse("k.py", source)
    assert message in caught.value.message


def test_a_name_like_the_contracts_is_free_where_the_file_uses_it():
    assert Kernel.parse("k.py", "space = 4\ndef run(x): return x + space\n").space == {}


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    ],
)
def test_a_file_as_windows_saves_it_is_the_same_kernel(tmp_path, save):
    text = f"# größer, 更快\n{RUN}"
    (tmp_path / "k.py").write_bytes(save(text))
    assert read_source(tmp_path / "k.py") == text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (RUN.encode("utf-16"), "line 1: the file is UTF-16"),
        (f"{RUN}# größer\n".encode("cp1252"), "line 3: the text is not UTF-8"),
        (b"#\n" * MAX_BYTES, f"line {MAX_BYTES // 2 + 1}: the file passes the limit of 256 KiB"),
    ],
    ids=["utf-16", "cp1252", "large"],
)
def test_an_unreadable_file_gets_the_cause(tmp_path, content, message):
    (tmp_path / "k.py").write_bytes(content)
    with pytest.raises(Rejection, match=message):
        read_source(tmp_path / "k.py")


@pytest.mark.parametrize(
    ("signature", "unserved", "keywords"),
    [
        ("a, b", "layout", {}),
        ("*inputs, **params", "layout", {}),
        ("a, b, *, layout", "bias", {"layout": "linear"}),
        ("a, b, bias=None, *, layout", None, {"layout": "linear"}),
        ("a, b, row=None, *, layout, bias", None, {"layout": "linear", "bias": True}),
    ],
)
def test_options_come_by_keyword_only_if_named(signature, unserved, keywords):
    kernel = Kernel.parse("k.py", f"def run({signature}): ...")
    workload = Gemm(m=1, n=1, k=1, dtype="half", layout="linear", bias=True)
    assert kernel.unserved_option(workload) == unserved
    assert kernel.option_keywords(workload) == keywords
    assert kernel.unserved_option(Gemm(m=1, n=1, k=1, dtype="half")) is None


@pytest.mark.parametrize(
    "line",
    [
        "import os",
        "from time import perf_counter",
        "import autoresearch.judge.referee",
        "from . import sibling",
        "from torch import *",
        "from torch import os",
        "import torch.utils.cpp_extension",
        "torch.os.system('')",
        "torch._C",
        "torch.cuda.Event = None",
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "__import__('os')",
        "eval('1')",
        "getattr(torch, 'o' + 's')",
        "getattr(torch, 'sys')",
        "().__class__",
        "__name__ = '__main__'",
        "(x for x in ()).gi_frame",
    ],
)
def test_the_screen_refuses(line):
    with pytest.raises(Rejection, match=r"k\.py, line 2: "):
        screen(Kernel.parse("k.py", f"import torch\n{line}\n{RUN}"), CudaTriton())


@pytest.mark.parametrize(
    "lines",
    [
        "from __future__ import annotations\nimport math, functools",
        "from triton.language.extra import libdevice",
        "try:\n    import triton.tools.tensor_descriptor\nexcept ImportError:\n    pass",
        "class A:\n    def __init__(self):\n        self._x = 1",
        "import torch\nwide = getattr(torch, 'float32')",
        "if __name__ == '__main__':\n    import time",
    ],
)
def test_the_screen_allows(lines):
    assert screen(Kernel.parse("k.py", f"{lines}\n{RUN}"), CudaTriton()) is None
