"""Whether exports are right, and as fast as their runs reported, where autoresearch is absent.

    python benchmarks/export.py NEW_DIR [RUN_OR_FOLDER_OF_RUNS] [--formats package kernels]

Without runs it makes three short ones on an NVIDIA card: Triton at two shapes, CUDA C++, and a
custom task. Each export gets a new virtual environment that holds only what it declares, linked
from this one, so no network is needed. Exit status 1 says that a test failed or a time was off.
"""

import argparse
import importlib.metadata
import json
import os
import subprocess
import sys
import time
import tomllib
import venv
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parent.parent
KERNELS = ROOT / "backends/cuda_triton/kernels"
SEARCHES = {
    "triton": [
        *("task=add_rmsnorm", "task.rows=[512,4096]", "task.cols=4096"),
        f"start={KERNELS / 'add_rmsnorm/resident.py'}",
    ],
    "cuda": [
        *("task=rmsnorm", "task.rows=4096", "task.cols=4096", "task.dtype=bfloat16"),
        f"start={KERNELS / 'rmsnorm/cuda_resident.py'}",
    ],
    "custom": [
        *("task=custom", f"task.path={ROOT / 'examples/gated_norm.py'}"),
        f"start={ROOT / 'examples/gated_norm_triton.py'}",
    ],
}
ALLOWED = 0.05
"""How far a time, or a speedup, may be from the run's."""
_CAPTURED = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
_START = time.monotonic()


def say(text: str) -> None:
    print(f"[{time.monotonic() - _START:4.0f} s] {text}", flush=True)


def autoresearch(*words: str) -> bool:
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"AUTORESEARCH_LIBRARY": "off", "PYTHONPATH": paths}
    command = [sys.executable, "-m", "autoresearch", *words]
    return _reported(words[0], subprocess.run(command, env=variables, **_CAPTURED))


def _reported(what: str, done: subprocess.CompletedProcess) -> bool:
    say(f"{what}: FAILED\n{done.stdout[-3000:]}" if done.returncode else f"{what}: done")
    return not done.returncode


class Clean:
    """An export, with a virtual environment of its own."""

    def __init__(self, runs: Path, format: str, folder: Path) -> None:
        self.format, self.out, self._home = format, folder / format, folder / f"{format}-venv"
        if not autoresearch("export", f"run={runs}", f"format={format}", f"out={self.out}"):
            sys.exit(1)
        venv.create(self._home, symlinks=True)
        self._site = next(self._home.glob("lib/python*/site-packages"))
        self._linked: set[str] = set()

    def python(self, *words: object) -> subprocess.CompletedProcess:
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [self._home / "bin/python", *map(str, words)]
        return subprocess.run(command, cwd=self._home, env=variables, **_CAPTURED)

    def passes(self) -> bool:
        if self.format == "package" and not self._installs():
            return False
        self._link((self.out / "checks/requirements.txt").read_text().split())
        if not self.python("-c", "import autoresearch").returncode:
            sys.exit(f"{self._home} is not clean: it has autoresearch")
        done = self.python("-m", "pytest", "-q", "--tb=short", self.out / "checks")
        (self._home.parent / f"{self.format}-tests.log").write_text(done.stdout)
        return _reported(f"{self.format}: {done.stdout.splitlines()[-1]}", done)

    def is_as_fast(self) -> bool:
        done = self.python(self.out / "checks/benchmark.py", "--json")
        lines = [line for line in done.stdout.splitlines() if line.startswith("{")]
        (self._home.parent / f"{self.format}-times.jsonl").write_text("\n".join([*lines, ""]))
        agreed = [_agrees(json.loads(line)) for line in lines]
        return _reported(f"{self.format}: benchmark", done) and all(agreed)

    def _installs(self) -> bool:
        """It must import before the needs of its checks are there."""
        project = tomllib.loads((self.out / "pyproject.toml").read_text())["project"]
        self._link(project["dependencies"])
        pip = "-m pip install --no-index --no-deps --no-build-isolation --target".split()
        done = subprocess.run([sys.executable, *pip, self._site, self.out], **_CAPTURED)
        imports = f"import {project['name'].replace('-', '_')}"
        return _reported("pip install", done) and _reported(imports, self.python("-c", imports))

    def _link(self, requirements: Iterable[str], extras: Iterable[str] = ()) -> None:
        for wanted in map(Requirement, requirements):
            marker = wanted.marker
            applies = not marker or any(marker.evaluate({"extra": e}) for e in ("", *extras))
            if not applies or str(wanted) in self._linked:
                continue
            self._linked.add(str(wanted))
            try:
                found = importlib.metadata.distribution(wanted.name)
            except importlib.metadata.PackageNotFoundError:
                say(f"note: {wanted.name} is not installed here")
                continue
            if not wanted.specifier.contains(found.version, prereleases=True):
                say(f"note: {wanted} is asked for, and {found.version} is here")
            for name in {file.parts[0] for file in found.files or ()} - {"..", "__pycache__"}:
                if not (self._site / name).is_symlink():
                    (self._site / name).symlink_to(Path(found.locate_file(name)).absolute())
            self._link(found.requires or (), wanted.extras)


def _agrees(now: dict) -> bool:
    then, ratio = now["recorded"], now["speedup"]["ratio"]
    line = f"  {now['workload']}: {now['time_us']:.4g} µs, {ratio:.3f}× {now['baseline']}"
    off = 0.0
    if then:
        line += f"; reported {then['time_us']:.4g} µs, {then['speedup']['ratio']:.3f}×"
        shares = now["time_us"] / then["time_us"], ratio / then["speedup"]["ratio"]
        off = max(abs(share - 1) for share in shares)
    host = f"host {now['host_us']:.0f} µs against {now['baseline_host_us']:.0f}"
    print("; ".join([line, host, *now["notes"]]), "OFF" * (off > ALLOWED), flush=True)
    return off <= ALLOWED


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("runs", type=Path, nargs="?")
    parser.add_argument("--formats", nargs="+", default=["package", "kernels"])
    options = parser.parse_args()
    if options.folder.exists():
        sys.exit(f"{options.folder} exists: name a new folder")
    options.folder.mkdir(parents=True)
    runs = options.runs or options.folder / "runs"
    results = [
        autoresearch(*words, "backend=cuda_triton", "budget.trials=4", f"run={runs / name}")
        for name, words in SEARCHES.items()
        if not options.runs
    ]
    exports = [Clean(runs, format, options.folder) for format in options.formats]
    with ThreadPoolExecutor() as pool:  # Only the timings need the device to themselves.
        results += pool.map(Clean.passes, exports)
    results += [each.is_as_fast() for each in exports]
    say("all agree" if all(results) else "NOT all agree")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
