"""`format=package`, for pip, and `format=kernels`, for Hugging Face's library of that name."""

import base64
import hashlib
import json
import shlex
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from autoresearch.backend import Backend
from autoresearch.errors import UsageError
from autoresearch.export.destination import write_files
from autoresearch.exporting import Request, Say, Winner
from autoresearch.packages.bundle import Bundle
from autoresearch.packages.flavour import Flavour
from autoresearch.store.folder import stored_proof


@dataclass(frozen=True)
class _Bundled(ABC):
    keys: ClassVar[tuple[str, ...]] = ("out", "name")
    backend: Backend
    flavour: Flavour

    def write(self, winners: Sequence[Winner], request: Request, say: Say) -> bool:
        if not winners:
            say("No winner can be exported, so nothing was written.")
            return False
        if len(devices := sorted({winner.device.name for winner in winners})) > 1:
            raise UsageError(f"these runs are from {' and '.join(devices)}: export them one by one")
        bundle = Bundle(self.backend, self.flavour, winners, request.name, say)
        out = request.paths["out"]
        write_files(out, self._files(bundle))
        if stored_proof(winners[0].file.parent):
            say("These are a model's kernels, each by itself. autoresearch.apply gives the model.")
        say(f"Wrote {out}. Its README.md says how to use, test and time it:")
        say(f"  {self._first_step(bundle, out)}")
        return True

    @abstractmethod
    def _files(self, bundle: Bundle) -> dict[str, str | bytes]: ...

    @abstractmethod
    def _first_step(self, bundle: Bundle, out: Path) -> str: ...


class Package(_Bundled):
    def _files(self, bundle: Bundle) -> dict[str, str | bytes]:
        module = bundle.module(bundle.name, None)
        return {
            "pyproject.toml": bundle.render("pyproject.toml.j2"),
            **{f"src/{bundle.name}/{path}": text for path, text in module.items()},
            **bundle.surroundings(None),
        }

    def _first_step(self, bundle: Bundle, out: Path) -> str:
        # A bare name would send pip to the index.
        install = f"pip install {shlex.quote(str(out.absolute()))}"
        return f"{install}, then: from {bundle.name} import {bundle.functions[0].name}"


class KernelsRepository(_Bundled):
    def _files(self, bundle: Bundle) -> dict[str, str | bytes]:
        variant = self.flavour.variant(bundle.device)
        target = variant.partition("-")[2]
        # One process may load several versions, which the library tells apart by this alone.
        identity = f"_{bundle.name}_{target}_{bundle.digest}"
        module = bundle.module(identity, variant)
        hashes = {path: hashlib.sha256(text.encode()).digest() for path, text in module.items()}
        metadata = {
            "name": bundle.name.replace("_", "-"),
            "id": identity,
            "version": 1,
            "license": "unknown",
            "python-depends": [],
            "backend": {"type": target},
            "digest": {
                "algorithm": "sha256",
                "files": {path: base64.b64encode(each).decode() for path, each in hashes.items()},
            },
        }
        module["metadata.json"] = json.dumps(metadata, indent=2) + "\n"
        built = {f"build/{variant}/{path}": text for path, text in module.items()}
        return bundle.surroundings(variant) | built

    def _first_step(self, bundle: Bundle, out: Path) -> str:
        return f"kernels.get_local_kernel(Path({str(out)!r})).{bundle.functions[0].name}"
