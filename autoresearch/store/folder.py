"""A run's folder. docs/run-format.md describes what it holds."""

import contextlib
import errno
import fcntl
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import filelock

from autoresearch.errors import UsageError
from autoresearch.kernel import Kernel
from autoresearch.model.inventory import Inventory, Survey
from autoresearch.model.record import FORMAT as PROOF_FORMAT
from autoresearch.model.record import Proof
from autoresearch.rewrite import Rewrite
from autoresearch.store.conditions import Conditions
from autoresearch.store.files import (
    TASK_DEFINITION,
    TASK_SOURCE,
    Versioned,
    as_json,
    read_json,
    read_versioned,
    replace_file,
)
from autoresearch.store.journal import Journal
from autoresearch.store.recalled import Recalled
from autoresearch.store.transcript import Transcript
from autoresearch.trial import Trial, Verdict

FORMAT = 1
CONFIG = "config.yaml"
SUMMARY, PAGE, RESULTS, CHART = "summary.json", "report.html", "results.tsv", "progress.png"
LOCK = ".lock"
MULTIRUN = "multirun.yaml"
"""Hydra writes this into a sweep's folder."""
TRACE, MODEL_LOG = "model-trace.json", "model-errors.log"
_IDENTITY = "run.json"
_CONDITIONS = "conditions.json"
_INVENTORY = "inventory.json"
_SURVEY = "survey.json"
_PROOF = "proof.json"
_NOT_OURS_TO_REPLACE = (
    *(CONFIG, "trials.jsonl", "verdicts.jsonl", "best.py", SUMMARY),
    *(PAGE, CHART, RESULTS, "rewrites.jsonl", "requests"),
    *(_CONDITIONS, _INVENTORY, _SURVEY, _PROOF, MULTIRUN, TASK_SOURCE, TASK_DEFINITION),
)


@dataclass(frozen=True)
class _Start:
    """A kernel that the search started from."""

    task: str
    name: str
    source_hash: str


@dataclass(frozen=True)
class _Identity(Versioned):
    device: str
    kernels: list[_Start]
    recalled: list[Recalled] = field(default_factory=list)


def holds_run(path: Path) -> bool:
    return os.path.isfile(path / _IDENTITY)


def in_use(path: Path) -> bool:
    """Whether a process holds the run. Unlike `open_run`, this writes nothing."""
    if not os.path.isfile(path / LOCK):
        return False
    try:
        with (path / LOCK).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def stored_inventory(path: Path) -> Inventory | None:
    """None unless the folder holds a GGUF file's run."""
    of_a_model = holds_run(path) and os.path.isfile(path / _INVENTORY)
    return read_json(path / _INVENTORY, Inventory) if of_a_model else None


def stored_survey(path: Path) -> Survey | None:
    """None unless the folder holds a whole model's run."""
    of_a_model = holds_run(path) and os.path.isfile(path / _SURVEY)
    return read_json(path / _SURVEY, Survey) if of_a_model else None


def stored_proof(path: Path) -> Proof | None:
    is_proved = os.path.isfile(path / _PROOF)
    return read_versioned(path / _PROOF, Proof, PROOF_FORMAT) if is_proved else None


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._identity = (
            read_versioned(path / _IDENTITY, _Identity, FORMAT) if holds_run(path) else None
        )
        if self._identity is None:
            for name in _NOT_OURS_TO_REPLACE:
                if (path / name).exists():
                    raise UsageError(f"{path} holds {name} but is no run: give another run=")
        self.trials = Journal(path / "trials.jsonl", Trial)
        self.verdicts = Journal(path / "verdicts.jsonl", Verdict)
        self.rewrites = Journal(path / "rewrites.jsonl", Rewrite)
        self.requests = Transcript(path / "requests")

    @property
    def begun(self) -> bool:
        return self._identity is not None

    @property
    def device(self) -> str | None:
        return self._identity.device if self._identity else None

    @property
    def starting_names(self) -> dict[str, str]:
        """Of the kernels that the search started from, by hash. No source is read."""
        starts = self._identity.kernels if self._identity else []
        return {start.source_hash: start.name for start in starts}

    @property
    def recalled(self) -> list[Recalled]:
        return self._identity.recalled if self._identity else []

    @property
    def conditions(self) -> Conditions | None:
        path = self.path / _CONDITIONS
        return read_json(path, Conditions) if path.is_file() else None

    @property
    def starting_kernels(self) -> list[tuple[str, Kernel]]:
        """Each with the name of its task. Empty until the run has begun."""
        starts = self._identity.kernels if self._identity else []
        return [(start.task, self.kernel(start.name, start.source_hash)) for start in starts]

    def require_device(self, device: str) -> None:
        if self._identity and self._identity.device != device:
            start = ", with start= naming the old best.py if you like"
            raise UsageError(
                f"{self.path} was run on {self._identity.device}, and this is {device}: give a "
                f"new run={start if (self.path / 'best.py').exists() else ''}"
            )

    def begin(
        self,
        device: str,
        kernels: Sequence[tuple[str, Kernel]],
        config: str,
        recalled: Sequence[tuple[Recalled, Kernel]] = (),
        files: Mapping[str, bytes] | None = None,
    ) -> None:
        """`files` are the task's own. A run that has its configuration has those too."""
        if self._identity is None:
            for _, kernel in (*kernels, *recalled):
                self.keep_source(kernel.source)
            starts = [_Start(task, kernel.name, kernel.hash) for task, kernel in kernels]
            self._identity = _Identity(FORMAT, device, starts, [each for each, _ in recalled])
            self.write(_IDENTITY, as_json(self._identity))
        for name, content in (files or {}).items():
            if not (self.path / name).is_file():
                self.write(name, content)
        self.write(CONFIG, config.encode())

    def write(self, name: str, content: bytes) -> None:
        replace_file(self.path / name, content)

    def keep_conditions(self, conditions: Conditions) -> None:
        self.write(_CONDITIONS, as_json(conditions))

    def keep_inventory(self, inventory: Inventory | Survey) -> None:
        name = _SURVEY if isinstance(inventory, Survey) else _INVENTORY
        self.write(name, as_json(inventory))

    def keep_proof(self, proof: Proof) -> None:
        self.write(_PROOF, as_json(proof))

    def keep_source(self, source: str) -> None:
        replace_file(self.source_path(Kernel.hash_of(source)), source.encode())

    def source_path(self, source_hash: str) -> Path:
        return self.path / "kernels" / f"{source_hash}.py"

    def source(self, source_hash: str) -> str:
        path = self.source_path(source_hash)
        source = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
        if Kernel.hash_of(source) != source_hash:
            raise UsageError(f"{path} is missing or was changed: restore it, or give a new run=")
        return source

    def kernel(self, name: str, source_hash: str) -> Kernel:
        return Kernel.parse(name, self.source(source_hash))


@contextlib.contextmanager
def writable_folder(path: Path) -> Iterator[None]:
    """Make the folder. If it is new and ends up empty, it is not left behind."""
    made = [folder for folder in (path, *path.parents) if not os.path.exists(folder)]
    try:
        try:
            path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path).close()
        except OSError as error:
            message = f"cannot write to {path} ({error.strerror}): give another run="
            raise UsageError(message) from None
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UsageError(
            f"the disk is full ({error.strerror}): free some space, then go on with run={path}"
        ) from None
    finally:
        with contextlib.suppress(OSError):
            for folder in made:
                folder.rmdir()


@contextlib.contextmanager
def open_run(path: Path) -> Iterator[RunFolder]:
    """Hold the folder against other processes."""
    with writable_folder(path):
        lock = filelock.FileLock(path / LOCK, blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            message = f"{path} is in use by another run: wait, or give another run="
            raise UsageError(message) from None
        try:
            yield RunFolder(path)
        finally:
            if not holds_run(path):
                (path / LOCK).unlink(missing_ok=True)
            lock.release()
