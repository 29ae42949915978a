"""Guard bands, poison, and the ledger of what one call of a kernel did."""

from dataclasses import dataclass, field
from typing import Any

from autoresearch.backend import Arrays
from autoresearch.errors import Rejection
from autoresearch.task import Array
from autoresearch.trial import Status

GUARD_BYTES = 1 << 16
POISON = 0xFF
"""Repeated, a NaN in every floating-point format."""
# Unlike the poison around inputs, so that copying from one band to another shows.
_ALLOCATION_GUARD = 0xA5


def differences(xp: Any, first: Array, second: Array | int) -> int:
    """A NaN is the same as another."""
    unequal = first != second
    # Counting widens each flag to 64 bits, which is much slower than finding none.
    if not xp.any(unequal):
        return 0
    return int(xp.count_nonzero(unequal & ((first == first) | (second == second))))


class Guarded:
    """Device memory with a band of known bytes on each side."""

    def __init__(self, arrays: Arrays, size: int, pattern: int) -> None:
        whole = arrays.raw(size + 2 * GUARD_BYTES)
        self.size = size
        self.payload = whole[GUARD_BYTES : GUARD_BYTES + size]
        self._bands = whole[:GUARD_BYTES], whole[GUARD_BYTES + size :]
        self._arrays = arrays
        self._pattern = pattern
        layout = arrays.layout(whole)
        assert layout is not None
        self._start = layout.address + GUARD_BYTES

    def paint(self) -> None:
        for band in self._bands:
            band[...] = self._pattern

    def holds(self, address: int) -> bool:
        return self._start <= address < self._start + self.size

    def check(self, name: str) -> None:
        for band, side in zip(self._bands, ("before the start", "past the end"), strict=True):
            if count := differences(self._arrays.xp, band, self._pattern):
                raise out_of_bounds(count, side, name)


@dataclass
class CallLedger:
    arrays: Arrays
    poison_at_once: bool
    """False in a batch, where poisoning happens outside the timing, in `reset`."""
    permits_library: bool = False
    launches: int = 0
    library_calls: list[str] = field(default_factory=list)
    """Those that were permitted."""
    _refusal: Rejection | None = None
    buffers: list[Guarded] = field(default_factory=list)
    _vouched: int = 0
    _used: int = 0
    _painted: int = 0

    def allocate(self, size: int) -> Array:
        # A batch that calls `run` again gets the same buffers again, already poisoned.
        if self._used == len(self.buffers) or self.buffers[self._used].size != size:
            self.buffers[self._used :] = [Guarded(self.arrays, size, _ALLOCATION_GUARD)]
            self._painted = min(self._painted, self._used)
        buffer = self.buffers[self._used]
        self._used += 1
        if self.poison_at_once:
            buffer.paint()
            buffer.payload[...] = POISON
            self._painted = self._used
        return buffer.payload

    def vouch(self, size: int) -> None:
        self._vouched += size

    def rewind(self) -> None:
        self._used = self._vouched = 0

    def reset(self) -> None:
        for buffer in self.buffers[self._painted :]:
            buffer.paint()
        self._painted = len(self.buffers)
        for buffer in self.buffers:
            buffer.payload[...] = POISON

    def refuse(self, operation: str) -> None:
        refusal = _host_work(operation) if self.permits_library else library_work(operation)
        self._refusal = self._refusal or refusal  # The kernel may catch it.
        raise refusal

    def delegate(self, operation: str) -> None:
        if not self.permits_library:
            self.refuse(operation)
        if operation not in self.library_calls:
            self.library_calls.append(operation)

    @property
    def allocated_bytes(self) -> int:
        return self._vouched + sum(buffer.size for buffer in self.buffers)

    def check(self, output_addresses: list[int]) -> None:
        """Raise unless the kernel's own launches wrote new arrays, and stayed inside them."""
        if self._refusal:
            raise self._refusal
        if not self.launches:
            raise no_launch()
        for address in [] if self._vouched else output_addresses:
            if not any(buffer.holds(address) for buffer in self.buffers[: self._used]):
                raise not_new()
        for number, buffer in enumerate(self.buffers[: self._painted], start=1):
            is_output = any(map(buffer.holds, output_addresses))
            buffer.check("its output" if is_output else f"its allocation number {number}")


def out_of_bounds(count: int, side: str, name: str) -> Rejection:
    return Rejection(Status.WRONG, f"it wrote out of bounds: {count} bytes {side} of {name}")


def no_launch() -> Rejection:
    return Rejection(Status.REFUSED, "not a kernel: `run` launched no kernel of its own")


def not_new() -> Rejection:
    message = "it returned an input or a remembered array, not a newly allocated one"
    return Rejection(Status.WRONG, message)


def _host_work(operation: str) -> Rejection:
    message = f"it reads an array's values on the host ({operation}): keep the work on the device"
    return Rejection(Status.REFUSED, message)


def library_work(operation: str) -> Rejection:
    return Rejection(
        Status.REFUSED,
        f"not a kernel: it leaves work to the library ({operation}). Outside its own kernels, "
        "`run` may only allocate, fill and take views",
    )
