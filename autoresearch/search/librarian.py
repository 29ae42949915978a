"""Between a run and the kernel library: what it starts from, and what it leaves for the next."""

import contextlib
import datetime
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from autoresearch import catalogue
from autoresearch.backend import Backend, Device
from autoresearch.custom.tasks import CustomTask
from autoresearch.errors import Rejection
from autoresearch.kernel import Kernel
from autoresearch.search.progress import Standing
from autoresearch.store.library import Entry, Library, versions_of
from autoresearch.store.recalled import Recalled
from autoresearch.task import Task, size_distance
from autoresearch.trial import Status, Trial

_NEAREST = 4
_MARK = " (library)"
# Of the baseline's speed. The full check of a slower kernel is long, and likely to be moot.
_WORTH_LEADING = 0.5
_UNSOUND, _BROKEN = (Status.WRONG, Status.REFUSED), (Status.RUNTIME_ERROR, Status.CRASHED)


class Librarian:
    """Trouble with the library is a warning, and never ends a run."""

    def __init__(
        self,
        library: Library,
        backend: Backend,
        device: Device,
        run: Path,
        warn: Callable[[str], None],
    ) -> None:
        self._library, self._backend, self._device = library, backend, device
        self._versions = versions_of(device)
        self._run = str(run.absolute()).encode(errors="replace").decode()
        self._warn = warn

    def recall(self, workload: Task, starts: Sequence[Kernel]) -> list[tuple[Recalled, Kernel]]:
        """The winners that are nearest to `workload`, the nearest first. None is believed."""
        known = {kernel.hash: kernel for kernel in starts}
        found: list[tuple[Recalled, Kernel]] = []
        for entry in sorted(self._of_task(workload), key=lambda e: self._distance(e, workload)):
            key, params = entry.setting
            try:
                name = entry.kernel.removesuffix(_MARK) + _MARK
                kernel = known.get(key) or Kernel.parse(name, entry.source)
            except Rejection:  # It may be written for another Python.
                continue
            repeated = any((each.source_hash, each.params) == entry.setting for each, _ in found)
            if repeated or kernel.unserved_option(workload):
                continue
            same = self._is_alike(entry, workload) and entry.sizes == workload.sizes
            leads = same and not found and entry.measurement.speedup.ratio >= _WORTH_LEADING
            recalled = Recalled(workload.label, kernel.name, key, params, entry.workload, leads)
            found.append((recalled, known.setdefault(key, kernel)))
            if len(found) == _NEAREST:
                break
        return found

    def keep(self, standing: Standing) -> None:
        """Offer its champion, if that was timed, and by a task that can tell right from wrong."""
        workload, champion = standing.workload, standing.champion
        if champion is None or (measured := champion.findings.measurement) is None:
            return
        if isinstance(workload, CustomTask) and workload.definition.flaws:
            return
        framework, *others = catalogue.baselines(self._backend, workload)
        # An incumbent is the baseline even where the framework is faster.
        imposed = any(each.incumbent and each.name == measured.baseline for each in others)
        if imposed and all(peer.name != framework.name for peer in measured.peers):
            return
        entry = Entry(
            backend=self._backend.name,
            device=self._device.name,
            versions=self._versions,
            task=workload.name,
            identity=workload.identity,
            options=workload.options,
            dtype=workload.dtype,
            sizes=workload.sizes,
            workload=workload.label,
            kernel=champion.trial.kernel,
            source=champion.candidate.kernel.source,
            params=champion.candidate.params,
            exported=champion.exported.source,
            measurement=measured,
            framework=framework.name,
            run=self._run,
            measured=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        )
        beaten = [(trial.source_hash, trial.params) for trial, _ in standing.population.kept]
        with self._writing():
            self._library.offer(entry, beaten)

    def withdraw(self, workload: Task, trial: Trial, status: Status) -> None:
        """Take out the entries that this failure puts in doubt."""
        how = "proved wrong" if status is Status.WRONG else f"failed ({status})"
        for entry in self._of_task(workload):
            same = entry.setting == (trial.source_hash, trial.params)
            if same and self._is_in_doubt(entry, workload, status):
                with self._writing():
                    self._library.withdraw(entry)
                    self._warn(
                        f"the library's kernel for {entry.workload} has {how}, and is "
                        f"taken out. It came from {entry.run}"
                    )

    def _is_in_doubt(self, entry: Entry, workload: Task, status: Status) -> bool:
        if not self._is_alike(entry, workload) or entry.changes(self._versions):
            return False
        # Any other failure may be this machine's doing, but a run cannot vouch for what it drops.
        lost_here = entry.sizes == workload.sizes and (status in _BROKEN or entry.run == self._run)
        return status in _UNSOUND or lost_here

    def _of_task(self, workload: Task) -> Iterator[Entry]:
        for entry in self._library.entries(workload.name):
            if (entry.backend, entry.identity) == (self._backend.name, workload.identity):
                yield entry

    def _is_alike(self, entry: Entry, workload: Task) -> bool:
        own = (self._device.name, workload.dtype, workload.options)
        return (entry.device, entry.dtype, entry.options) == own

    def _distance(self, entry: Entry, workload: Task) -> tuple[float, ...]:
        return (
            entry.device != self._device.name,
            (entry.options != workload.options) + (entry.dtype != workload.dtype),
            size_distance(workload.sizes, entry.sizes),
            bool(entry.changes(self._versions)),
            -entry.measurement.speedup.ratio,
        )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, NotImplementedError) as error:  # Some file systems have no locks.
            self._warn(
                f"the kernel library in {self._library.path} cannot be changed "
                f"({getattr(error, 'strerror', None) or error}): give library=DIR or library=off"
            )
