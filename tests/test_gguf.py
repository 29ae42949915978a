"""From a GGUF file to the products of a token."""

import os
import struct
import time
from pathlib import Path

import gguf
import pytest

from autoresearch.cli.main import main
from autoresearch.errors import UsageError
from autoresearch.model import gguf_file
from autoresearch.model.survey import survey

from .gguf_files import LLAMA, write

pytestmark = pytest.mark.usefixtures("scripted_search")

FILE = Path("m.gguf")


def products(path):
    return [(*each.settings.values(), each.calls) for each in survey(path, [1]).operations]


def omitted(path):
    return {name: each for each in survey(path, [1]).omissions for name in each.names}


@pytest.mark.parametrize("alignment", [None, 256])
def test_every_type_is_placed_as_the_gguf_package_places_it(alignment):
    tensors = {kind.name: (kind.name, 2, 3, 256) for kind in gguf.GGMLQuantizationType}
    write(FILE, tensors, alignment=alignment)
    assert [(t.name, t.type, t.axes, t.offset, t.bytes) for t in gguf_file.read(FILE).tensors] == [
        (t.name, t.tensor_type.name, tuple(t.shape), t.data_offset, t.n_bytes)
        for t in gguf.GGUFReader(FILE).tensors
    ]


def test_an_embedding_is_a_product_only_if_it_is_tied_to_the_output():
    layers = [(64, 256, "q4_k", 4), (8, 256, "q4_0", 1)]
    assert products(write(FILE)) == [layers[0], (96, 256, "q8_0", 1), layers[1]]
    write(FILE, LLAMA | {"output.weight": ("Q6_K", 96, 256)})
    assert products(FILE) == [layers[0], (96, 256, "q6_k", 1), layers[1]]
    assert omitted(FILE)["token_embd.weight"].bytes == 8 * 34
    assert products(write(FILE, numbers={"attention.causal": 0})) == layers


def test_what_is_not_covered_counts_the_bytes_that_a_token_reads():
    tensors = {
        "blk.0.ffn_up_exps.weight": ("Q4_K", 8, 4, 256),
        "blk.0.attn_k_b.weight": ("Q8_0", 2, 4, 32),
        "blk.0.ffn_gate_inp.weight": ("F16", 8, 32),
        "blk.0.attn_norm.weight": ("F32", 32),
        "position_embd.weight": ("Q8_0", 50, 32),
        "blk.1.attn_q.weight": ("Q4_0", 8, 32),
    }
    numbers = {"expert_used_count": 2, "block_count": 2, "nextn_predict_layers": 1}
    left = omitted(write(FILE, tensors, numbers=numbers))
    assert [left[name].bytes for name in tensors] == [2 * 4 * 144, 8 * 34, 512, 128, 34, 0]


def test_a_type_from_the_future_is_listed():
    data = write(FILE, {"new": ("Q8_0", 4, 256), "old": ("Q4_0", 8, 32)}).read_bytes()
    FILE.write_bytes(data.replace(struct.pack("<QQI", 256, 4, 8), struct.pack("<QQI", 256, 4, 999)))
    assert products(FILE) == [(8, 32, "q4_0", 1)]
    assert ("999" in (new := omitted(FILE)["new"]).reason, new.bytes) == (True, 32 * 34)


def test_a_huge_file_with_a_large_vocabulary_is_read_at_once():
    write(FILE, {"output.weight": ("Q8_0", 3, 32)}, words="ab" * 50_000)
    rows = 70_000_000_000 // 34
    data = FILE.read_bytes()
    FILE.write_bytes(data.replace(struct.pack("<QQ", 32, 3), struct.pack("<QQ", 32, rows)))
    os.truncate(FILE, len(data) + 34 * rows)  # It takes no room.
    start = time.process_time()
    assert products(FILE) == [(rows, 32, "q8_0", 1)]
    assert time.process_time() - start < 1
    FILE.unlink()


def test_any_part_of_a_split_file_gives_the_whole():
    whole = survey(write(Path("whole.gguf")), [1])
    write(FILE, split_max_tensors=3)
    first, second, third = sorted(Path().glob("m-*.gguf"))
    assert products(first) == products(third) == products(Path("whole.gguf"))
    assert survey(second, [1]).fingerprint == whole.fingerprint
    second.rename("other.gguf")
    with pytest.raises(UsageError, match=r"part 2 of 3 is missing.*m-00002-of-00003\.gguf"):
        survey(third, [1])
    with pytest.raises(UsageError, match="one of 3 parts, and its name"):
        survey(Path("other.gguf"), [1])
    second.write_bytes(third.read_bytes())
    with pytest.raises(UsageError, match="is not part 2 of 3"):
        survey(first, [1])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"", "it is empty"),
        (lambda data: b"PK\3\4" + data, "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: data[:-40], "truncated: it has"),
        (lambda data: data[:200], "truncated inside its header"),
        (lambda data: b"GGUF\1" + data[5:], "version 1"),
        (lambda data: data[:16] + b"\xff" * 8 + data[24:], "damaged"),
        (lambda _: write(FILE, endianess=gguf.GGUFEndian.BIG).read_bytes(), "big-endian"),
        pytest.param(
            lambda _: write(FILE, {}).read_bytes(), "nothing to tune", marks=pytest.mark.slow
        ),
        (lambda _: write(FILE, {"w": ("Q3_K", 4, 256)}).read_bytes(), "nothing to tune"),
    ],
)
def test_a_bad_file_gets_one_line_and_leaves_nothing(spoil, cause, capfd):
    FILE.write_bytes(spoil(write(FILE).read_bytes()))
    assert main(["model", f"model={FILE}"]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert (cause in line, FILE.name in line, os.listdir()) == (True, True, [FILE.name])


@pytest.mark.slow
def test_no_damage_to_the_header_is_a_fault_of_ours():
    data = write(FILE, {"token_embd.weight": ("Q8_0", 2, 32), "a_exps": ("F16", 2, 2)}).read_bytes()
    refused = 0
    for place in range(gguf.GGUFReader(FILE).data_offset):
        for byte in (b"\0", b"\x09", b"\xff"):
            FILE.write_bytes(data[:place] + byte + data[place + 1 :])
            try:
                survey(FILE, [1])
            except UsageError:
                refused += 1
    assert refused > 100
