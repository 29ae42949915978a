"""How far a model's outputs may be from the reference."""

import numpy as np

from autoresearch.model.record import Error
from autoresearch.proof.accuracy import complaint, error_of


def test_one_bad_row_shows_and_masked_logits_must_stay_masked():
    true = np.ones((400, 4))
    true[:, 0] = -np.inf
    off = true.copy()
    off[7, 1:] += 0.5
    assert "worst row" in complaint(error_of([off], [true]), Error(0.01, 0.01))
    assert complaint(error_of([true * 1.03], [true]), Error(0.01, 0.01)) is None
    assert error_of([np.ones((400, 4))], [true]) is error_of([true[1:]], [true]) is None
