"""The seam between the engine and a framework's models. `Backend.models` gives the backend's side.

An adapter loads, runs and measures. What is right, what is faster and which kernel goes are
decided in the engine. Every method may raise `UsageError`, which reaches the user as it is,
and so does a warning that is attributed to the backend's own code.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from autoresearch.model.inventory import Survey
from autoresearch.model.kit import Kit
from autoresearch.model.scenario import Scenario
from autoresearch.task import Array

EAGER = "eager"
"""The original, as its library runs it."""
REFERENCE = "reference"
"""The original with the same weights, at a higher precision. It is never timed."""

Entrant: TypeAlias = str | Kit
"""One of those two, one of `Adapter.rivals`, or the model with a kit's kernels put in."""


@dataclass(frozen=True)
class Outputs:
    arrays: Sequence[Array]
    """NumPy's, of floats. The last axis is that of a row, such as one position's logits."""
    calls: Mapping[str, int] = field(default_factory=dict)
    """For a kit: how often each of its kernels, by label, really ran on the way to them."""


class Adapter(Protocol):
    """One loaded model, in a child process.

    What it builds for a kit in a phase it keeps under `Kit.key(phase)`, until `forget`.
    """

    def survey(self, trace: Path) -> Survey:
        """Profile each phase and write a Chrome trace to `trace`; without the device, estimate."""

    def rivals(self, phase: str) -> list[str]:
        """The framework's compiled settings, the likely best first. `EAGER` is not among them."""

    def outputs(self, entrant: Entrant, phase: str, *, prompt: int | None, quick: bool) -> Outputs:
        """On inputs that are the same for every entrant: decoding is fed fixed tokens.

        `prompt` is a length in place of the scenario's. With `quick`, which serves the search for
        a kernel at fault, the kit's kernels must run, but nothing else need be compiled.
        """

    def sample(self, entrant: Entrant, phase: str) -> float:
        """Seconds for one step, under the same loop for all. The first call builds and warms up."""

    def forget(self, entrant: Entrant, phase: str) -> None:
        """Free what was built for it."""


class Models(Protocol):
    """Made in a child process, or by `apply` in the user's own."""

    @property
    def imports(self) -> Mapping[str, object]:
        """Modules that a kernel gets in place of the real ones."""

    @property
    def versions(self) -> dict[str, str]:
        """Of the installed libraries that define models, which `Device.versions` leaves out."""

    def adapter(self, scenario: Scenario) -> Adapter: ...

    def patch(self, model: Any, kit: Kit, scenario: Scenario) -> Any:
        """What `apply` returns for the user's model. `scenario` is the one that was proved.

        The user's line is at a warning's `stacklevel=4`.
        """
