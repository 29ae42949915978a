"""Which kernel of a kit serves a call."""

import dataclasses

import numpy as np

from autoresearch.backends.cpu_c.backend import CpuC
from autoresearch.export.best import standalone
from autoresearch.kernel import Candidate, Kernel
from autoresearch.model.kit import Kit, Piece

from . import scripted_judge
from .scripted_model import SCORES


def test_a_kit_counts_only_calls_that_reach_a_kernel_within_its_range():
    source = (
        "def supports(case, params):\n    return case.rows < 9\n\n\ndef run(x):\n    return 7\n"
    )
    backend, device = CpuC(), scripted_judge.Lab.device
    exported = standalone(Candidate(Kernel.parse("k.py", source), {}), SCORES, backend, device)
    piece, far = Piece(SCORES, exported.kernel, device, {}), SCORES.resized({"rows": 1})
    kit = Kit({"forward": [SCORES, far]}, {SCORES: piece})
    found = [kit.find(SCORES.resized({"rows": rows})) for rows in (1, 8, 9)]
    assert found == [None, piece, None]
    assert kit.find(dataclasses.replace(SCORES, dtype="float16")) is None
    assert piece.run(np.ones((8, 4), np.float32)) == 7
    assert piece.run(np.ones((9, 4), np.float32))[0, 0] == 0.25
    assert piece.calls == 1
