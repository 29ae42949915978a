import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autoresearch.errors import UsageError
from autoresearch.store.journal import Journal
from autoresearch.trial import Status, Trial

params = st.dictionaries(
    st.text(max_size=5),
    st.one_of(st.none(), st.booleans(), st.integers(), st.floats(-1e9, 1e9), st.text(max_size=5)),
    max_size=3,
)
trials = st.builds(
    Trial,
    status=st.sampled_from(Status),
    message=st.text(max_size=20),
    number=st.integers(1, 99),
    workload=st.just("gemm"),
    kernel=st.text(max_size=5),
    source_hash=st.just("0"),
    params=params,
    elapsed_s=st.floats(0, 1e5),
)


@given(st.lists(trials, min_size=1, max_size=4), trials, st.data())
def test_a_cut_at_any_byte_loses_only_the_unfinished_record(written, later, data):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trials.jsonl")
        journal, ends = Journal(path, Trial), []
        for trial in written:
            journal.append(trial)
            ends.append(path.stat().st_size - 1)
        cut = data.draw(st.one_of(st.integers(0, ends[-1] + 1), st.sampled_from(ends)))
        path.write_bytes(path.read_bytes()[:cut])
        finished = [trial for trial, end in zip(written, ends, strict=True) if end <= cut]
        resumed = Journal(path, Trial)
        assert resumed.records == finished
        resumed.append(later)
        assert Journal(path, Trial).records == [*finished, later]
        assert path.read_bytes().count(b"\n") == len(finished) + 1


def test_damage_before_the_end_is_named_and_nothing_is_removed(tmp_path):
    path = tmp_path / "trials.jsonl"
    path.write_text("1\n{oops\n3\n")
    with pytest.raises(UsageError, match="line 2, is damaged"):
        Journal(path, int)
    assert path.read_text() == "1\n{oops\n3\n"
