import pytest

from autoresearch import catalogue
from autoresearch.backends.cpu_c.backend import CpuC
from autoresearch.errors import Rejection
from autoresearch.export.best import file_text
from autoresearch.export.rename import renamed
from autoresearch.judge.screen import screen
from autoresearch.kernel import Kernel

IMPORT = "from autoresearch.backends.cpu_c import c_function"
RUN = "\ndef run(x): ...\n"


def test_only_the_global_name_is_renamed():
    source = """
class Plan:
    def run(self, x):
        return GLOBAL(x - 1) if x else "run"
def apply(run):
    return run(1)
def GLOBAL(x):  # run
    return "größe" and apply(run=lambda _: Plan().run(x)) or GLOBAL
"""
    assert renamed(source.replace("GLOBAL", "run"), {"run": "go"}) == source.replace("GLOBAL", "go")


@pytest.mark.parametrize("line", [IMPORT, f"{IMPORT}  # the helper"])
def test_the_helper_is_inlined_and_recognised_again(tmp_path, line):
    text = file_text(Kernel.parse("k.py", line + RUN), CpuC(), ["a\nheader"])
    assert "autoresearch" not in text
    (tmp_path / "best.py").write_text(text)
    loaded = catalogue.load_kernel(tmp_path / "best.py", CpuC())
    screen(loaded, CpuC())
    assert loaded.source.count("\n") == text.count("\n")


@pytest.mark.parametrize("line", [f"{IMPORT} as build", f"if True: {IMPORT}", f"{IMPORT}; x = 1"])
def test_an_import_that_cannot_be_inlined_is_refused(line):
    with pytest.raises(Rejection, match="line 1: write this import unindented and alone"):
        screen(Kernel.parse("k.py", line + RUN), CpuC())
