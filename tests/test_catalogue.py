"""benchmarks/catalogue.py, on made-up records."""

import json
import runpy
from types import SimpleNamespace

import pytest

from autoresearch import catalogue
from autoresearch.backends.cuda_triton.backend import CudaTriton
from autoresearch.cli import config
from autoresearch.errors import UsageError

from .support import ROOT

script = SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks/catalogue.py")))


def record(row, ended, speedups, copy=None):
    peers = [
        {"name": name, "time_us": 10 * s, "speedup": s, "speedup_low": s, "speedup_high": s}
        for name, s in speedups.items()
    ]
    best = {"kernel": "k.py", "time_us": 10, "copy": copy and {"share": copy}}
    verdict = "faster" if peers[0]["speedup"] > 1 else "slower"
    return {"row": row, "dtype": "float16", "device": "card", "ended": ended, "seconds": 30} | {
        "best": best, "peers": peers, "verdict": verdict, "sustained": 1, "absent": {},
    }  # fmt: skip


def table(folder, *sittings):
    paths = [folder / f"{number}.jsonl" for number in range(len(sittings))]
    for path, records in zip(paths, sittings, strict=True):
        path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return script.table(script.merged(paths), only_run=True)


def test_every_row_is_a_workload_whose_target_names_real_peers():
    for row in script.ROWS:
        workload = config.default_task(row.task, "cuda_triton", **row.sizes)
        peers = {kernel.name for kernel in catalogue.baselines(CudaTriton(), workload)}
        assert list(row.sizes) == list(workload.size_names)
        assert row.target.keys() <= {*peers, script.BEST, script.COPY}


def test_the_latest_record_counts_even_if_it_is_a_loss(tmp_path):
    wins = [record(row.name, "1", {"cuBLAS": 1.04}) for row in script.ALIGNED]
    assert "is 1.040×: the target of 1.03× is met" in table(tmp_path, wins)
    assert "undecided" in table(tmp_path, wins[1:])
    text = table(tmp_path, [record(wins[0]["row"], "2", {"cuBLAS": 0.9})], wins)
    assert "0.900× (0.900 to 0.900), slower" in text
    assert "7 met their target" in text
    assert "is 1.021×: the target of 1.03× is **not met**" in text


@pytest.mark.parametrize(
    ("row", "speedups", "copy", "met"),
    [
        ("cross_entropy-4096x32000", {"Liger": 1.1, "torch.compile": 1.7}, None, True),
        ("cross_entropy-4096x32000", {"Liger": 1.7}, None, False),
        ("softmax-4096x4096", {"Liger": 1.0}, 0.96, True),
        ("softmax-4096x4096", {"Liger": 1.0}, 0.94, False),
        ("softmax-4096x4096", {"Liger": 1.0, "torch.compile": 0.98}, 0.96, False),
    ],
)
def test_a_target_is_held_against_the_peer_that_it_names(tmp_path, row, speedups, copy, met):
    assert ("| yes |" in table(tmp_path, [record(row, "1", speedups, copy)])) == met


def test_rows_are_chosen_by_task_or_pattern():
    names = [row.name for row in script.chosen(["swiglu", "*50257*", "gemm-4096x5*"])]
    assert names == ["swiglu-2048x14336", "gemm-4096x50257x768", "softmax-1024x50257"]
    with pytest.raises(UsageError, match="no row is named 'gem'"):
        script.chosen(["gem"])
