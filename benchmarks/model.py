"""Whole models on an NVIDIA card, from built-in configurations with random weights. No network.

    python benchmarks/model.py run a.jsonl                        every row
    python benchmarks/model.py run a.jsonl llama --minutes 2      one row, with a shorter search
    python benchmarks/model.py table a.jsonl                      Markdown

A row is one `model` command. Its result is then loaded with `autoresearch.apply`, in a process of
its own, and used at three lengths that were not searched. `run` appends a line as each row ends,
and of a row's records for one device the latest counts.
"""

import argparse
import concurrent.futures
import datetime
import json
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import catalogue
from catalogue import Record

import autoresearch
from autoresearch.errors import UsageError, unknown

LLAMA = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
"""Llama-3.2-1B's."""
QWEN3 = {
    "model_type": "qwen3",
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
}
"""Qwen3-0.6B's. The defaults of transformers are GPT-2's smallest, and BERT's base."""
DECODING = {"prompt": 512, "generate": 200, "cache": 1024}


@dataclass(frozen=True)
class Row:
    config: dict[str, Any]
    keys: dict[str, Any]
    minutes: float
    unsearched: tuple[int, ...] = (77, 300, 811)


ROWS = {
    "llama": Row(LLAMA, DECODING, 8),
    "llama-prefill": Row(LLAMA, {"prompt": 2048, "phases": "prefill"}, 5, (333, 1000, 3001)),
    "qwen3": Row(QWEN3, DECODING, 6),
    "gpt2": Row({"model_type": "gpt2"}, DECODING, 6),
    "bert": Row({"model_type": "bert"}, {"batch": 8, "prompt": 512}, 4, (77, 300, 411)),
}
TIMES = ("model", "step", "ours, ms", "eager", "torch.compile", "over it", "kernels", "error")
USES = ("model", "prompt", "kernel calls", "error", "tokens as the reference's", "tokens/s")


def run(options: argparse.Namespace) -> int:
    for name in set(options.rows) - set(ROWS):
        raise unknown("row", name, ROWS)
    runs = options.runs or Path("runs", time.strftime("models-%Y%m%d-%H%M%S"))
    failed = False
    for name in options.rows or ROWS:
        record = measure(name, runs.absolute() / name, options)
        with options.records.open("a", encoding="utf-8") as records:
            print(json.dumps(record, ensure_ascii=False), file=records)
        print(tables([record]), flush=True)
        failed |= "error" in record
    return int(failed)


def measure(name: str, folder: Path, options: argparse.Namespace) -> Record:
    row, source, log = ROWS[name], folder / "model", folder / "log"
    if folder.exists():
        raise UsageError(f"{folder} exists, and would be resumed: give another --runs")
    source.mkdir(parents=True)
    layers = {"num_hidden_layers": options.layers} if options.layers else {}
    (source / "config.json").write_text(json.dumps(row.config | layers))
    keys = row.keys | {"dtype": "bfloat16", "random_weights": "true"}
    minutes = options.minutes or row.minutes
    words = [f"model={source}", f"run={folder / 'run'}", f"budget.minutes={minutes}"]
    words += ["backend=cuda_triton", *(f"model.{key}={value}" for key, value in keys.items())]
    start = time.monotonic()
    with log.open("wb") as output:
        command = [sys.executable, "-m", "autoresearch", "model", *words]
        environment = os.environ | {"AUTORESEARCH_LIBRARY": "off"}
        subprocess.call(command, stdout=output, stderr=output, env=environment)
    if not (stored := folder / "run" / "proof.json").is_file():
        raise UsageError(f"{name} ended without a proof: {catalogue.last_line(log)}")
    proof = json.loads(stored.read_bytes())
    if not proof["device"]["timed"]:
        raise UsageError("there is no card here, so nothing can be timed")
    record: Record = {
        "row": f"{name}, {options.layers} layers" if layers else name,
        "ended": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "minutes": minutes,
        "seconds": round(time.monotonic() - start, 1),
        "device": proof["device"],
        "phases": proof["phases"],
    }
    spawning = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, mp_context=spawning) as pool:
        try:
            record["uses"] = pool.submit(uses, proof, folder / "run", row.unsearched).result()
        except Exception as error:  # The search's figures are worth keeping all the same.
            record["error"] = f"{type(error).__name__}: {error}"
    return record


def uses(proof: Record, folder: Path, lengths: tuple[int, ...]) -> list[Record]:
    return list(use(proof, folder, lengths))


def use(proof: Record, folder: Path, lengths: tuple[int, ...]) -> Iterator[Record]:
    """What a user of the run gets at each length, beside the original and the reference."""
    import msgspec
    import torch

    from autoresearch.backends.cuda_triton.model.loading import Source, dtype_of
    from autoresearch.backends.cuda_triton.model.precision import widened
    from autoresearch.model.scenario import DECODE, Scenario
    from autoresearch.proof.accuracy import error_of

    torch.set_grad_enabled(False)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    source = Source(msgspec.convert(proof["scenario"], Scenario), device)
    model = source.load()
    fast, new = autoresearch.apply(model, folder), source.scenario.generate
    decodes = any(phase["name"] == DECODE for phase in proof["phases"])

    def counted(work: Callable[[], Any]) -> tuple[Any, dict[str, int]]:
        before, result = fast.kernel_calls, work()
        return result, {label: calls - before[label] for label, calls in fast.kernel_calls.items()}

    def generate(ids: Any) -> tuple[Any, float]:
        start = time.perf_counter()
        tokens = fast.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, eos_token_id=None
        ).cpu()
        return tokens.to(device), new / (time.perf_counter() - start)

    def last(which: Any, ids: Any, rows: int) -> Any:
        more = {"logits_to_keep": rows, "use_cache": False} if model.can_generate() else {}
        return which(ids, **more)[0][:, -rows:].float()

    def at(length: int) -> Record:
        ids = source.tokens(length, device)
        if not decodes:
            ours, calls = counted(lambda: last(fast, ids, 16))
            with widened(dtype_of(model)):
                true = [last(model, ids, 16).cpu().numpy()]
            errors = [error_of([y.cpu().numpy()], true) for y in (ours, last(model, ids, 16))]
            return {"prompt": length, "calls": calls, "errors": [e and e.overall for e in errors]}
        for _ in range(2):  # It compiles, and then captures.
            generate(ids)
        (tokens, rate), calls = counted(lambda: generate(ids))
        with widened(dtype_of(model)):
            true = last(model, tokens[:, :-1], new).argmax(-1)
        choices = tokens[:, length:], last(model, tokens[:, :-1], new).argmax(-1)
        return {
            "prompt": length,
            "calls": calls,
            "generated": true.numel(),
            "agreeing": [int((each == true).sum()) for each in choices],
            "tokens_per_s": rate,
        }

    return map(at, lengths)


def time_cells(record: Record, phase: Record) -> list[str]:
    kept = sum(each["fate"] == "kept" for each in phase["placements"])
    cells = [record["row"], f"{phase['name']} of {phase['tokens']}"]
    if phase["failure"]:
        return [*cells, phase["failure"], *[""] * (len(TIMES) - 3)]
    eager = next(each for each in phase["rivals"] if each["name"] == "eager")
    best = next((each for each in phase["rivals"] if each is not eager), None)
    check = next(each for each in phase["checks"] if each["prompt"] is None)
    return [
        *cells,
        f"{phase['time_us'] / 1e3:.3f}",
        f"{eager['time_us'] / 1e3:.3f}",
        f"{best['time_us'] / 1e3:.3f} ({best['name']})" if best else "",
        "{ratio:.2f}× ({low:.2f} to {high:.2f})".format(**best["speedup"]) if best else "",
        f"{kept} of {len(phase['placements'])}",
        beside([check[key]["overall"] for key in ("error", "own_error")], ".2g"),
    ]


def use_cells(record: Record, use: Record) -> list[str]:
    calls = [count for count in use["calls"].values() if count]
    return [
        record["row"],
        str(use["prompt"]),
        f"{sum(calls)}, by {len(calls)} of {len(use['calls'])}",
        beside(use["errors"], ".2g") if "errors" in use else "",
        f"{beside(use['agreeing'], 'd')} of {use['generated']}" if "agreeing" in use else "",
        f"{use['tokens_per_s']:.0f}" if "tokens_per_s" in use else "",
    ]


def beside(pair: list[Any], form: str) -> str:
    """Ours, and in brackets the original's."""
    return "{} ({})".format(*("not finite" if each is None else f"{each:{form}}" for each in pair))


def tables(records: list[Record]) -> str:
    def table(head: tuple[str, ...], rows: list[list[str]]) -> str:
        lines = [head, ["---"] * len(head), *rows]
        escaped = ([" ".join(c.split()).replace("|", "\\|") for c in line] for line in lines)
        return "\n".join(f"| {' | '.join(line)} |" for line in escaped)

    parts = []
    for device in dict.fromkeys(record["device"]["name"] for record in records):
        latest = {r["row"]: r for r in records if r["device"]["name"] == device}.values()
        parts += [
            f"{device}, bfloat16. In brackets, errors and tokens are the original's.",
            table(TIMES, [time_cells(r, phase) for r in latest for phase in r["phases"]]),
            table(USES, [use_cells(r, use) for r in latest for use in r.get("uses", ())]),
            *(f"{r['row']} could not be used: {r['error']}" for r in latest if "error" in r),
        ]
    return "\n\n".join(parts)


def table(options: argparse.Namespace) -> int:
    lines = (line for path in options.records for line in path.read_bytes().splitlines())
    print(tables(sorted(map(json.loads, lines), key=lambda record: record["ended"])))
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    running = commands.add_parser("run")
    running.add_argument("records", type=Path)
    running.add_argument("rows", nargs="*", help=f"of {', '.join(ROWS)}")
    running.add_argument("--minutes", type=float, help="each row's budget, in place of its own")
    running.add_argument("--layers", type=int, help="fewer than the model has, for a quick look")
    running.add_argument("--runs", type=Path, help="the folder for the runs")
    running.set_defaults(command=run)
    listing = commands.add_parser("table")
    listing.add_argument("records", type=Path, nargs="+")
    listing.set_defaults(command=table)
    options = parser.parse_args()
    try:
        return int(options.command(options))
    except (UsageError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
