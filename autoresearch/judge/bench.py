"""A candidate worker: runs kernels on the dealt inputs and posts what came out.

It decides nothing in a kernel's favour. All that it posts is judged in another process.
"""

import builtins
import statistics
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from autoresearch.backend import Backend, Batch, Inputs, LazyBatch, MixedRuntime, Run
from autoresearch.errors import Rejection
from autoresearch.judge import guards, mailbox
from autoresearch.judge.guards import POISON, CallLedger, Guarded, differences
from autoresearch.judge.mailbox import Deal, Mailbox, roll_into, rolled_parts
from autoresearch.judge.prepared import Prepared
from autoresearch.judge.tamper import Seal
from autoresearch.kernel import Candidate
from autoresearch.loader import Loaded, with_mutable_inputs
from autoresearch.task import Array, Task
from autoresearch.trial import Status

LONGEST_SAMPLE_S = 0.1


@dataclass
class _Slot:
    """A place for one set of inputs. It keeps its addresses while their values change."""

    buffers: list[Guarded]
    arrays: list[Array]
    shift: int = 0


@dataclass
class _Entry:
    candidate: Candidate
    loaded: Loaded
    batch: Batch | None = None
    ledgers: list[CallLedger | None] = field(default_factory=list)
    prepared: dict[int, Prepared] = field(default_factory=dict)
    """By the position of the array that each stands in for."""

    def disarm(self) -> None:
        self.batch, self.ledgers, self.prepared = None, [], {}


class Bench:
    def __init__(self, backend: Backend, descriptor: int) -> None:
        self.self_test = backend.self_test
        self._backend = backend
        self._runtime = backend.runtime()
        self._arrays = self._runtime.arrays
        self._mailbox = Mailbox(descriptor, self._arrays)
        self._entries: dict[int, _Entry] = {}
        self._deal: Deal | None = None
        self._dealt: list[Array] = []
        self._slots: list[_Slot] = []
        own = [sys.modules[__name__], guards, mailbox, Bench, CallLedger, Guarded, Mailbox, Seal]
        self.seal = Seal([builtins, time, statistics, *own, *self._runtime.protected])
        self.classify = self._runtime.classify

    def load(self, key: int, candidate: Candidate) -> None:
        imports = {} if candidate.library else self._runtime.imports
        self._entries[key] = _Entry(candidate, Loaded(candidate.kernel, imports))

    def unload(self, key: int) -> None:
        del self._entries[key]

    def call(self, key: int, deal: Deal, shift: int) -> tuple[int, list[str]]:
        """Make one watched call and post its results. Returns its bytes and its library calls."""
        self._fill(key, deal, [shift])
        ledger = self._ledger(key, deal, poison_at_once=True)
        result = self._runtime.verify(self._bound(key, deal), self._inputs(key, deal, 0), ledger)
        self._post(deal, 0, result, ledger)
        return (ledger.allocated_bytes, ledger.library_calls) if ledger else (0, [])

    def own_share(self, key: int, deal: Deal, shift: int) -> list[float]:
        """Post a call's results, and return samples of the share of time in its own kernels."""
        self._fill(key, deal, [shift])
        ledger = self._ledger(key, deal, poison_at_once=False)
        assert ledger is not None
        assert isinstance(self._runtime, MixedRuntime)
        run, inputs = self._bound(key, deal), self._inputs(key, deal, 0)
        result, shares = self._runtime.own_shares(run, inputs, ledger)
        self._post(deal, 0, result, ledger)
        return shares

    def spin(
        self, key: int, deal: Deal, shift: int, calls: int, span: tuple[float, float]
    ) -> float:
        """Call as a user would, unwatched and often; post the last call, made on new values.

        It aims for `calls`, within a `span` of seconds. Returns a call's median time to return.
        """
        self._fill(key, deal, [0])
        library = self._entries[key].candidate.library
        call = self._backend.call(
            self._bound(key, deal), self._inputs(key, deal, 0), library=library
        )
        times: list[float] = []
        earliest, latest = (time.perf_counter() + seconds for seconds in span)
        while time.perf_counter() < (latest if len(times) < calls else earliest):
            start = time.perf_counter()
            call.launch()
            times.append(time.perf_counter() - start)
            if len(times) % 16 == 0:  # A full queue would make launches wait for the device.
                self._arrays.wait()
        self._fill(key, deal, [shift])
        self._post(deal, 0, call.result(), None)
        return statistics.median(times)

    def arm(self, key: int, deal: Deal, most: int, memory: int) -> tuple[int, int]:
        """Prepare a batch. Returns its calls, fewer for a slow kernel, and what each allocates."""
        entry, run = self._entries[key], self._bound(key, deal)
        entry.batch, entry.ledgers = None, []
        self._fill(key, deal, [0])
        for _ in range(2):  # The first call may also load the code.
            warm_up = self._ledger(key, deal, poison_at_once=False)
            start = time.perf_counter()
            self._runtime.verify(run, self._inputs(key, deal, 0), warm_up)
            self._arrays.wait()
            by_time = int(LONGEST_SAMPLE_S / (time.perf_counter() - start))
            if by_time >= most:
                break
        allocated = warm_up.allocated_bytes if warm_up else 0
        held = allocated + sum(each.array.nbytes for each in entry.prepared.values())
        by_memory = memory // held if held else most
        calls = max(1, min(most, by_time, by_memory))
        self._fill(key, deal, [0] * calls)
        entry.ledgers = [self._ledger(key, deal, poison_at_once=False) for _ in range(calls)]
        slots = [self._inputs(key, deal, slot) for slot in range(calls)]
        entry.batch = self._runtime.time(run, slots, entry.ledgers)
        return calls, allocated

    def disarm(self, key: int) -> None:
        self._entries[key].disarm()

    def stage(self, key: int, deal: Deal, shifts: list[int], repeats: int) -> None:
        """Put new values in each slot of the batch, and poison all that it allocates."""
        self._fill(key, deal, shifts)
        for ledger in self._entries[key].ledgers:
            if ledger:
                ledger.reset()
        if isinstance(batch := self._batch(key), LazyBatch):
            batch.stage(repeats)
        self._arrays.wait()

    def replay(self, key: int, repeats: int) -> float:
        return self._batch(key).run(repeats)

    def collect(self, key: int, deal: Deal, slot: int) -> None:
        self._post(deal, slot, self._batch(key).outputs[slot], self._entries[key].ledgers[slot])

    def _batch(self, key: int) -> Batch:
        batch = self._entries[key].batch
        assert batch is not None
        return batch

    def _bound(self, key: int, deal: Deal) -> Run:
        entry = self._entries[key]
        return with_mutable_inputs(entry.loaded.bind(entry.candidate, deal.workload), deal.workload)

    def _ledger(self, key: int, deal: Deal, *, poison_at_once: bool) -> CallLedger | None:
        if self._entries[key].candidate.library:
            return None
        return CallLedger(self._arrays, poison_at_once, deal.workload.permits_library)

    def _inputs(self, key: int, deal: Deal, slot: int) -> Inputs:
        prepared, arrays = self._entries[key].prepared, enumerate(self._slots[slot].arrays)
        given = (prepared[at].slots[slot] if at in prepared else x for at, x in arrays)
        return deal.workload.arguments(given, deal.scalars)

    def _fill(self, key: int, deal: Deal, shifts: Sequence[int]) -> None:
        if self._deal != deal:
            if self._deal and self._deal.workload != deal.workload:
                self._slots = []
                for entry in self._entries.values():
                    entry.disarm()
            self._dealt = []
            self._deal, self._dealt = deal, self._mailbox.fetch(deal.workload, "inputs")
        while len(self._slots) < len(shifts):
            self._slots.append(self._new_slot(deal))
        for slot, shift in zip(self._slots, shifts, strict=False):
            roll_into(deal.workload, slot.arrays, self._dealt, shift)
            slot.shift = shift
        if self._entries[key].candidate.library:
            self._prepare(self._entries[key], deal, shifts)

    def _prepare(self, entry: _Entry, deal: Deal, shifts: Sequence[int]) -> None:
        for position, operand in enumerate(deal.workload.array_inputs):
            if not entry.loaded.defines(function := f"prepare_{operand.name}"):
                continue
            known = entry.prepared.get(position)
            if known is None or known.deal != deal:
                prepare = entry.loaded.bind(entry.candidate, deal.workload, function)
                given = deal.workload.arguments(self._dealt, deal.scalars)
                made = self._backend.call(prepare, given, library=True)
                array = result[0] if isinstance(result := made.result(), tuple) else result
                known = Prepared(deal, array, known.slots if known else [])
            entry.prepared[position] = known
            known.roll(self._arrays, position, shifts)

    def _new_slot(self, deal: Deal) -> _Slot:
        workload, slot = deal.workload, _Slot([], [])
        for operand in workload.array_inputs:
            buffer = Guarded(self._arrays, workload.bytes_of(operand), POISON)
            buffer.paint()
            slot.buffers.append(buffer)
            shape, dtype = workload.shape(operand), workload.dtype_of(operand)
            slot.arrays.append(self._arrays.typed(buffer.payload, shape, dtype))
        return slot

    def _post(self, deal: Deal, slot: int, result: object, ledger: CallLedger | None) -> None:
        self._arrays.wait()
        workload = deal.workload
        outputs = list(result) if type(result) is tuple else [result]
        if extra := len(outputs) - len(workload.results):
            returned = len(workload.outputs) + extra
            message = f"it returned {returned} arrays; the task has {len(workload.outputs)}"
            raise Rejection(Status.WRONG, message)
        addresses = []
        for operand, output in zip(workload.results, outputs, strict=True):
            layout = self._arrays.layout(output)
            if layout is None:
                message = f"it returned a {type(output).__name__}, not a plain array on the device"
                raise Rejection(Status.WRONG, message)
            shape, dtype = workload.shape(operand), workload.dtype_of(operand)
            if (layout.shape, layout.dtype) != (shape, dtype):
                raise Rejection(
                    Status.WRONG,
                    f"`{operand.name}` is {layout.dtype}{list(layout.shape)} and should be "
                    f"{dtype}{list(shape)}",
                )
            addresses.append(layout.address)
        if ledger:
            ledger.check(addresses[: len(workload.outputs)])
        self._check_inputs(workload, self._slots[slot])
        self._mailbox.post(workload, "outputs", outputs)

    def _check_inputs(self, workload: Task, slot: _Slot) -> None:
        """Done here, on the device: the judge could only ask this same process for them."""
        for operand, buffer, array in zip(
            workload.array_inputs, slot.buffers, slot.arrays, strict=True
        ):
            buffer.check(f"its input `{operand.name}`")
            layout = self._arrays.layout(array)
            if not (layout and buffer.holds(layout.address)):
                raise Rejection(Status.WRONG, f"it moved its input `{operand.name}` elsewhere")
        changed: Counter[str] = Counter()
        for operand, now, dealt in rolled_parts(workload, slot.arrays, self._dealt, slot.shift):
            if not operand.mutable:
                changed[operand.name] += differences(self._arrays.xp, now, dealt)
        for name, count in (+changed).items():
            raise Rejection(Status.WRONG, f"it changed {count} elements of its input `{name}`")
