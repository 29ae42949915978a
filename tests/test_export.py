import pytest

from autoresearch import catalogue
from autoresearch.backends.cpu_c.backend import CpuC
from autoresearch.errors import Rejection
from autoresearch.export.best import file_text
from autoresearch.export.rename import globals_of, renamed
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


@pytest.mark.parametrize(
    "source",
    [
        "@GLOBAL\ndef f(N=GLOBAL, *, x: GLOBAL = 0):\n    return N\n",
        "def f():\n    global other, GLOBAL\n    GLOBAL = 1\n",
        "def f():\n    return [N for N in GLOBAL], {GLOBAL: x for x in ()}\n",
        "class GLOBAL(GLOBAL):\n    N = 1\n    twice = 2 * N\n    f = lambda self: GLOBAL\n",
        "def f():\n    import N\n    return lambda: N\nGLOBAL = f\n",
        "from math import (\n    pi,\n    tau as GLOBAL,  # kept\n)\n",
    ],
)
def test_renaming_follows_the_rules_of_scope(source):
    assert renamed(source.replace("GLOBAL", "N"), {"N": "M"}) == source.replace("GLOBAL", "M")


def test_renaming_reaches_into_formatted_strings_and_imports():
    source = 'from math import e\nTEXT = f"""{e:.1f}\n  e {e:.1f} {e=:.0f}"""\n'
    exec(renamed(source, {"e": "euler"}), names := {})
    assert names["TEXT"] == "2.7\n  e 2.7 e=3"
    assert "e" not in names


def test_only_names_with_two_meanings_clash():
    first = globals_of("import a.b\nimport a.b as b\nfrom a import c\nN = min = 1\nmine = max")
    second = globals_of("import a\nfrom a import b, d as c\nN = max = min(1, 2)")
    assert first.clashes(second) == {"c", "N", "min"}
    assert second.clashes(first) == {"c", "N", "max"}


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
