import os
from pathlib import Path

import pytest

from autoresearch.packages.checks.subject import Export, Subject

_EXPORT = Export(Path(__file__).resolve().parent.parent)
os.environ.update(_EXPORT.record.environment)


@pytest.fixture(params=_EXPORT.subjects, ids=lambda each: each.shape.label.replace(" ", "-"))
def subject(request: pytest.FixtureRequest) -> Subject:
    """Each function at each of its tuned shapes."""
    chosen: Subject = request.param
    return chosen
