"""The child process in which a model is loaded. It runs only kernels that passed the full tier."""

import contextlib
import dataclasses
import faulthandler
import os
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from autoresearch.backend import Backend, Device
from autoresearch.errors import Rejection, UsageError
from autoresearch.judge.process.serve import is_out_of_memory
from autoresearch.kernel import Kernel
from autoresearch.keys import without_keys
from autoresearch.model.adapter import REFERENCE, Adapter, Entrant
from autoresearch.model.inventory import Survey
from autoresearch.model.kit import Kit, Piece
from autoresearch.model.record import Error
from autoresearch.model.scenario import Scenario
from autoresearch.proof.accuracy import error_of
from autoresearch.task import Array, Task
from autoresearch.text import in_one_line
from autoresearch.trial import Status

Choice: TypeAlias = frozenset[tuple[str, Task]]
"""The phases and workloads that get their kernel."""


@dataclass(frozen=True)
class Stock:
    """All that a kit can be made from."""

    sites: Mapping[str, Sequence[Task]]
    kernels: Mapping[Task, Kernel]
    device: Device

    def pieces(self, imports: Mapping[str, object]) -> dict[Task, Piece]:
        return {w: Piece(w, kernel, self.device, imports) for w, kernel in self.kernels.items()}

    def kit(self, pieces: Mapping[Task, Piece], choice: Choice) -> Kit:
        everywhere = {(phase, site) for phase, sites in self.sites.items() for site in sites}
        return Kit(self.sites, {site: pieces[site] for _, site in choice}, everywhere - choice)


@dataclass(frozen=True)
class Reading:
    error: Error | None
    calls: dict[str, int]


class Resident:
    def __init__(self, backend: Backend, folder: Path, log: Path | None, stacks: Path) -> None:
        os.chdir(folder)  # A factory may name files from where the user is.
        self._models, self._own_code, self._log = backend.models(), backend.folder, log
        self._stacks = os.open(stacks, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        self._heard: dict[str, None] = {}
        self._adapter: Adapter
        self._references: dict[tuple[str, int | None], Sequence[Array]] = {}

    def do(self, seconds: float, method: str, *arguments: Any) -> object:
        """After `seconds` it writes where each thread is, since the parent is about to end it."""
        faulthandler.dump_traceback_later(seconds, file=self._stacks)
        try:
            return getattr(self, method)(*arguments)
        except UsageError as error:
            raise Rejection(Status.REFUSED, str(error)) from None
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise Rejection(Status.CRASHED, in_one_line(error) + self._logged()) from None
        finally:
            faulthandler.cancel_dump_traceback_later()

    def load(self, scenario: Scenario, stock: Stock | None) -> dict[str, str]:
        self._adapter = self._models.adapter(scenario)
        if stock:
            self._stock, self._pieces = stock, stock.pieces(self._models.imports)
        return self._models.versions

    def survey(self, trace: Path) -> Survey:
        with self._listening(""):
            found = self._adapter.survey(trace)
        return dataclasses.replace(found, warnings=[*dict.fromkeys(found.warnings) | self._heard])

    def heard(self) -> list[str]:
        return list(self._heard)

    def rivals(self, phase: str) -> list[str]:
        return self._adapter.rivals(phase)

    def read(self, entrant: str | Choice, phase: str, prompt: int | None, quick: bool) -> Reading:
        if (phase, prompt) not in self._references:
            true = self._adapter.outputs(REFERENCE, phase, prompt=prompt, quick=False)
            self._references[phase, prompt] = true.arrays
        with self._listening(_about(entrant, phase)):
            found = self._adapter.outputs(self._entrant(entrant), phase, prompt=prompt, quick=quick)
        return Reading(error_of(found.arrays, self._references[phase, prompt]), dict(found.calls))

    def sample(self, entrant: str | Choice, phase: str) -> float:
        with self._listening(_about(entrant, phase)):
            return self._adapter.sample(self._entrant(entrant), phase)

    def forget(self, entrant: str | Choice, phase: str) -> None:
        self._adapter.forget(self._entrant(entrant), phase)

    def _entrant(self, entrant: str | Choice) -> Entrant:
        return entrant if isinstance(entrant, str) else self._stock.kit(self._pieces, entrant)

    @contextlib.contextmanager
    def _listening(self, about: str) -> Iterator[None]:
        """Nobody sees this process's output, and the backend's own warnings bear on the result."""
        with warnings.catch_warnings(record=True) as heard:
            yield
        for each in heard:
            if Path(each.filename).resolve().is_relative_to(self._own_code.resolve()):
                self._heard[f"{about}{each.message}"] = None

    def _logged(self) -> str:
        if self._log:
            with contextlib.suppress(OSError), self._log.open("a", encoding="utf-8") as log:
                print(without_keys(traceback.format_exc()), file=log)
                return f" (traceback in {self._log})"
        return ""


def _about(entrant: str | Choice, phase: str) -> str:
    return f"{phase}, {entrant if isinstance(entrant, str) else 'with kernels'}: "
