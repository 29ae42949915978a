"""A model whose errors and times are written down, for testing what the engine makes of them."""

import collections
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
import numpy as np

from autoresearch.backends.cpu_c.backend import CpuC
from autoresearch.errors import Rejection
from autoresearch.judge.process import serve
from autoresearch.model.adapter import EAGER, REFERENCE, Outputs
from autoresearch.model.inventory import Phase, Rest, Site, Survey
from autoresearch.model.kit import Kit
from autoresearch.tasks.gemm import Gemm
from autoresearch.tasks.rmsnorm import RmsNorm
from autoresearch.tasks.softmax import Softmax
from autoresearch.trial import Status

NORM = RmsNorm(rows=1, cols=64, dtype="float32")
HEAD = Gemm(m=1, n=96, k=64, dtype="float32")
SCORES = Softmax(rows=4, cols=40, dtype="float32")
WIDE = Gemm(m=30, n=64, k=64, dtype="float32")
SITES = {"prefill": [WIDE, HEAD], "decode": [NORM, HEAD, SCORES]}
OWN_ERROR = 0.01


class TimeUp(BaseException):
    """Stands in for a request that outlasts its deadline."""


@dataclass
class Script:
    """Both the backend's `Models` and its adapter. A step takes 1 ms with no kernel."""

    sites: dict = field(default_factory=lambda: dict(SITES))
    site_us: dict = field(default_factory=lambda: collections.defaultdict(lambda: 400.0))
    saves: dict = field(default_factory=lambda: collections.defaultdict(lambda: 0.1))
    """Milliseconds, by phase and workload."""
    faults: dict = field(default_factory=dict)
    """By workload: wrong, nan, crash, unused, compiled, short, short compiled, hang or stuck.

    Under None, with no kernel too.
    """
    rival_ms: dict = field(default_factory=lambda: {"compiled": 1.0, "tuned": 0.95})
    versions: dict = field(default_factory=lambda: {"zoo": "1"})
    imports: dict = field(default_factory=dict)
    builds: set = field(default_factory=set)
    """Of kits and of rivals."""
    on_build: Callable = id
    loads: int = 0
    too_large: str | None = None
    name: str = "layers.0.mlp"

    def adapter(self, scenario):
        self.scenario, self.loads = scenario, self.loads + 1
        return self

    def patch(self, model, kit, scenario):
        return kit

    def survey(self, trace):
        trace.write_text("{}")
        phases = [
            Phase(
                name,
                30 if name == "prefill" else 1,
                [Site.of(each, 2, self.site_us[each], [self.name]) for each in sites],
                [Rest("embedding", 1, 200.0)],
                5_000_000,
            )
            for name, sites in self.sites.items()
        ]
        return Survey("object, 2 layers", True, phases, too_large=self.too_large)

    def rivals(self, phase):
        return list(self.rival_ms)

    def outputs(self, entrant, phase, *, prompt, quick):
        true = np.ones((4, 8))
        if entrant == REFERENCE:
            return Outputs([true])
        placed = self._placed(entrant, phase, build=not quick)
        faults = {self.faults.get(each) for each in [*placed, *[None] * (entrant != EAGER)]}
        if "hang" in faults or ("stuck" in faults and not quick):
            raise TimeUp
        if "crash" in faults:
            raise RuntimeError("an illegal memory access")
        shown = {"wrong", "compiled" * (not quick), "short" * bool(prompt)}
        shown.add("short compiled" * bool(prompt and not quick))
        error = np.nan if "nan" in faults else 1 if faults & shown else OWN_ERROR
        calls = {each.label: 2 for each in placed if self.faults.get(each) != "unused"}
        return Outputs([true + error], calls)

    def sample(self, entrant, phase):
        if isinstance(entrant, Kit):
            return (1 - sum(self.saves[phase, w] for w in self._placed(entrant, phase))) / 1e3
        if entrant == EAGER:
            return 4e-3
        self._build(phase, entrant)
        return self.rival_ms[entrant] / 1e3

    def forget(self, entrant, phase):
        pass

    def _build(self, phase, key):
        if (phase, key) not in self.builds:
            self.builds.add((phase, key))
            self.on_build(key)

    def _placed(self, entrant, phase, build=True):
        if not isinstance(entrant, Kit):
            return []
        if build:
            self._build(phase, entrant.key(phase))
        return [site for site in self.sites[phase] if entrant.find(site, phase)]


class InProcess:
    """Stands in for a `Child`, with the same replies."""

    def __init__(self, role, *_):
        self._service = role.make_service()

    def ask(self, returns, seconds, method, *arguments):
        reply = serve._answer(self._service, method, arguments, sealed=False)
        if "TimeUp" in reply.message:
            raise Rejection(Status.TIMEOUT, "still running")
        if reply.status is not Status.OK:
            raise Rejection(reply.status, reply.message)
        return msgspec.json.decode(reply.value, type=returns)

    def end(self):
        pass


def script_models(monkeypatch):
    """Every model of `cpu_c` is then the `Script` that this returns, proved in this process."""
    script = Script()
    monkeypatch.setattr("autoresearch.proof.stage.Child", InProcess)
    monkeypatch.setattr("autoresearch.proof.vetting._ROUNDS", 8)
    monkeypatch.setattr(CpuC, "models", lambda _: script)
    return script
