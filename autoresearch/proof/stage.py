"""The parent's handle on a loaded model."""

import contextlib
import math
import os
import re
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import NoneType
from typing import Any, Self, TypeVar

from autoresearch.backend import Backend
from autoresearch.errors import Rejection, UsageError
from autoresearch.judge.process.child import Child
from autoresearch.judge.process.crew import UNLIMITED
from autoresearch.judge.process.serve import Role
from autoresearch.model.inventory import Survey
from autoresearch.model.scenario import Scenario
from autoresearch.proof.resident import Choice, Reading, Resident, Stock
from autoresearch.trial import Status

T = TypeVar("T")

_LOAD_S = 6 * 3600.0  # It may have to be downloaded.
_GRACE_S = 2.0  # For the child to write its stacks.
_FOR_THE_HUB = re.compile(
    r"(HF|TRANSFORMERS|SSL_CERT)_\w+|\w+_CA_BUNDLE|(?i:(https?|all|no)_proxy)"
)


@dataclass(frozen=True)
class Watch:
    """Over a model that fails, or is stuck."""

    seconds: float
    """The most for one request."""
    log: Path | None = None
    """For tracebacks."""


class Stage:
    """After a failure, which may have left the device unusable, the model is loaded afresh."""

    def __init__(
        self,
        backend: Backend,
        scenario: Scenario,
        stock: Stock | None = None,
        watch: Watch | None = None,
    ) -> None:
        watch = watch or Watch(math.inf)
        self._seconds, self._log = min(watch.seconds, _LOAD_S), watch.log and watch.log.absolute()
        self.versions: dict[str, str] = {}
        self._backend, self._scenario, self._stock = backend, scenario, stock
        self._scratch = tempfile.TemporaryDirectory("", "autoresearch-", ignore_cleanup_errors=True)
        self._stacks = Path(self._scratch.name, "stacks")
        self._child: Child | None = None
        self._warm: set[tuple[str | Choice, str]] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._unload()
        self._scratch.cleanup()

    def survey(self) -> tuple[Survey, bytes | None]:
        """With its Chrome trace, if it has one."""
        trace = Path(self._scratch.name, "trace.json")
        try:
            found = self._ask(Survey, "survey", trace)
        except Rejection as failure:
            raise self.unusable("be profiled", failure) from None
        return found, trace.read_bytes() if trace.is_file() else None

    def rivals(self, phase: str) -> list[str]:
        return self._ask(list[str], "rivals", phase)

    def read(self, entrant: str | Choice, phase: str, prompt: int | None, quick: bool) -> Reading:
        return self._ask(Reading, "read", entrant, phase, prompt, quick)

    def warm(self, entrant: str | Choice, phase: str) -> None:
        if (entrant, phase) not in self._warm:
            self._ask(float, "sample", entrant, phase)
            self._warm.add((entrant, phase))

    def sample(self, entrant: str | Choice, phase: str) -> float:
        self.warm(entrant, phase)
        return self._ask(float, "sample", entrant, phase)

    def forget(self, entrant: str | Choice, phase: str) -> None:
        self._warm.discard((entrant, phase))
        if self._child:
            self._ask(NoneType, "forget", entrant, phase)

    def warnings(self) -> list[str]:
        """That the backend gave while the model ran."""
        return self._ask(list[str], "heard") if self._child else []

    def unusable(self, doing: str, failure: Rejection) -> UsageError:
        """For a failure in which no kernel had a part."""
        source = self._scenario.source
        if failure.status is Status.OUT_OF_MEMORY:
            mend = "use a smaller model.batch, model.prompt or model.dtype, or free some memory"
            return UsageError(f"{source} is too large to {doing} here ({gist(failure)}): {mend}")
        if failure.status is Status.TIMEOUT:
            mend = "if it is only slow, give the same run= with a larger budget.build_minutes"
            return UsageError(f"{source} could not {doing}: {gist(failure)}: {mend}")
        if failure.status is Status.REFUSED:
            return UsageError(failure.message)
        return UsageError(f"{source} could not {doing}: {gist(failure)}")

    def _ask(self, returns: type[T], method: str, *arguments: Any) -> T:
        child = self._child or self._load()
        try:
            seconds = self._seconds
            return child.ask(returns, seconds + _GRACE_S, "do", seconds, method, *arguments)
        except Rejection as failure:
            self._unload()
            if failure.status is Status.TIMEOUT:
                raise Rejection(Status.TIMEOUT, self._stuck()) from None
            raise

    def _stuck(self) -> str:
        text = f"it had not ended after budget.build_minutes={self._seconds / 60:g}"
        if self._log:
            with contextlib.suppress(OSError), self._log.open("ab") as log:
                log.write(self._stacks.read_bytes())
                text += f" ({self._log} shows where it was)"
        return text

    def _load(self) -> Child:
        scratch = Path(self._scratch.name)
        hub = {name: value for name, value in os.environ.items() if _FOR_THE_HUB.fullmatch(name)}
        if self._stock:  # The survey has fetched the model, and kernels get no key.
            hub = {name: value for name, value in hub.items() if "TOKEN" not in name}
        role = Role(partial(Resident, self._backend, Path.cwd(), self._log, self._stacks))
        # With the framework's usual caches, which then spare a later proof, and `apply`, builds.
        environment = hub | self._backend.environment(None)
        self._child = child = Child(role, environment, scratch, UNLIMITED)
        try:
            arguments = ("do", _LOAD_S, "load", self._scenario, self._stock)
            self.versions = child.ask(dict[str, str], _LOAD_S, *arguments)
        except Rejection as failure:
            raise self.unusable("be loaded", failure) from None
        return child

    def _unload(self) -> None:
        if self._child:
            self._child.end()
        self._child = None
        self._warm.clear()


def gist(failure: Rejection) -> str:
    return failure.message.partition("\n")[0] or failure.status.value
