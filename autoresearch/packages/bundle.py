"""The files that a package and a `kernels` repository have in common."""

import functools
import hashlib
import importlib.metadata
import keyword
import pprint
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import jinja2
import msgspec

from autoresearch import __version__
from autoresearch.backend import Backend
from autoresearch.custom.source import needed_for
from autoresearch.errors import UsageError
from autoresearch.exporting import Say, Winner
from autoresearch.packages import copies, record
from autoresearch.packages.flavour import TEMPLATES, Flavour
from autoresearch.packages.operations import functions, outcome
from autoresearch.store.files import as_json
from autoresearch.task import Operand, Scalar
from autoresearch.text import printable

_CHECKS = Path(__file__).with_name("checks")
_PYTEST_INI = "# So that an enclosing project's settings stay out.\n[pytest]\nnorecursedirs = *\n"
_NAME = re.compile(r"[a-z][a-z0-9_]*[a-z0-9]")
# Modules that an export imports, and namespaces of `torch.ops`.
_TAKEN = {copies.OURS, copies.COPY, "benchmark", "checks", "kernels", "aten", "prim", "prims"}


class Bundle:
    def __init__(
        self,
        backend: Backend,
        flavour: Flavour,
        winners: Sequence[Winner],
        name: str | None,
        say: Say,
    ) -> None:
        self._backend, self._flavour = backend, flavour
        self.functions = functions(winners, backend, say)
        self.device = self.functions[0].record.device
        first, *others = self.functions
        self.name = (name or f"tuned_{'kernels' if others else first.name}").replace("-", "_")
        sources = [each.name + each.source for each in self.functions]
        self.digest = hashlib.sha256(repr((self.name, sources)).encode()).hexdigest()[:10]
        self._imported = copies.foreign(each.source for each in self.functions)
        if copies.OURS in self._imported:
            raise UsageError(
                f"the task's own code imports {copies.OURS}, which an export may not need: write "
                "its baseline without that, and search again"
            )
        self._checks = self._check_files()
        self._require_free_name()
        own = copies.foreign(each.baselines[0].source for each in self.functions if each.definition)
        own -= {name.partition(".")[0] for name in backend.allowed_imports}
        named = _distributions(own)
        for module in sorted(own - named.keys()):
            say(f"warning: the task imports {module}, which the export cannot list as a dependency")
        self.requirements = flavour.requirements(self.device, self._imported)
        self.requirements += sorted(set(named.values()))

    def module(self, namespace: str, variant: str | None) -> dict[str, str]:
        """The importable package, by paths inside it."""
        values = pprint.pformat(msgspec.to_builtins(self._record(variant)), sort_dicts=False)
        files = {
            "__init__.py": self.render("init.py.j2", namespace=namespace),
            "_record.py": f"RECORD = {values}\n",
            **{f"_{each.name}.py": each.source for each in self.functions},
        }
        if (shared := self._flavour.folder / "operation.py").is_file():
            files["_operation.py"] = shared.read_text(encoding="utf-8")
        return files

    def surroundings(self, variant: str | None) -> dict[str, str | bytes]:
        """The README, the record and the checks, by paths in the export."""
        needs = {*self.requirements, *self._check_requirements(), *["kernels"] * bool(variant)}
        return {
            "README.md": self.render("README.md.j2", variant=variant),
            record.FILE: as_json(self._record(variant)) + b"\n",
            "checks/pytest.ini": _PYTEST_INI,
            "checks/requirements.txt": "".join(f"{each}\n" for each in sorted(needs)),
            **{f"checks/{path}": text for path, text in self._checks.items()},
        }

    def render(self, template: str, **values: object) -> str:
        environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader([self._flavour.folder, TEMPLATES]),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            keep_trailing_newline=True,
        )
        environment.filters |= {"repr": repr, "text": _markdown, "outcome": outcome}
        environment.tests |= {
            "array": lambda each: isinstance(each, Operand),
            "scalar": lambda each: isinstance(each, Scalar),
        }
        return environment.get_template(template).render(bundle=self, **values)

    def _record(self, variant: str | None) -> record.Record:
        return record.Record(
            format=record.FORMAT,
            name=self.name,
            variant=variant,
            backend=self._backend.name,
            exported_by=f"{copies.OURS} {__version__}",
            environment=self._backend.environment(None),
            sample_seconds=self._backend.sample_seconds,
            operations=[each.record for each in self.functions],
        )

    def _check_files(self) -> dict[str, str]:
        flavour = self._flavour
        scripts = [*_CHECKS.glob("test_*.py"), *flavour.folder.glob("test_*.py")]
        scripts += [_CHECKS / "benchmark.py", _CHECKS / "conftest.py"]
        own = {path.name: path.read_text(encoding="utf-8") for path in scripts}
        own[f"{copies.COPY}/exported.py"] = self.render("exported.py.j2", flavour=flavour)
        data = {}
        for function in self.functions:
            if definition := function.definition:  # The rest of the user's file stays behind.
                stored = as_json(replace(definition, source=""))
                data[f"tasks/{function.name}.json"] = stored.decode() + "\n"
                if not definition.plain:
                    own[f"tasks/{function.name}.py"] = needed_for(
                        definition.source, [definition.title]
                    )
            for place, baseline in enumerate(function.baselines):
                own[f"baselines/{function.name}_{place}.py"] = baseline.source
        package = flavour.rig.partition(".")[0]
        copied = copies.copies(own.values(), package, flavour.left_out(self.device))
        return copied | data | {path: copies.redirected(text) for path, text in own.items()}

    def _check_imports(self) -> set[str]:
        """Of the baselines, only those that the recorded speedups are against."""
        code = [path for path in self._checks if path.endswith(".py")]
        needed = [self._checks[path] for path in code if not path.startswith("baselines/")]
        needed += [copies.redirected(rival.source) for f in self.functions for rival in f.rivals]
        return copies.foreign(needed) - {path.partition("/")[0] for path in code}

    def _check_requirements(self) -> set[str]:
        return {"pytest", *_distributions(self._check_imports() - self._imported).values()}

    def _require_free_name(self) -> None:
        if not _NAME.fullmatch(self.name) or keyword.iskeyword(self.name):
            raise UsageError(
                f"name={self.name} cannot be imported: use two or more of a to z, digits and _, "
                "with a letter first and no _ last"
            )
        if self.name in {
            *_TAKEN,
            *sys.stdlib_module_names,
            *self._imported,
            *self._check_imports(),
        }:
            raise UsageError(f"name={self.name} would hide the module of that name: give another")


def _distributions(modules: Iterable[str]) -> dict[str, str]:
    """By module. Only what is installed here is named, so that no name is a guess."""
    found = {module: set(_providers().get(module, ())) for module in modules}
    return {module: names.pop() for module, names in found.items() if len(names) == 1}


_providers = functools.cache(importlib.metadata.packages_distributions)


def _markdown(text: object) -> str:
    line = " ".join(printable(str(text)).split())
    return re.sub(r"[\\`*\[\]<>|&!#~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)
