"""The shipped Metal kernels are built to be fast, as far as the emulator's counts can show."""

import numpy as np
import pytest

from .metal_rig import at_defaults

ROW_TASKS = ["softmax", "rmsnorm", "layernorm", "add_rmsnorm"]
ROW_KERNELS = [f"{task}/{kind}" for task in ROW_TASKS for kind in ("resident", "streaming")]


def width(counts, name):
    """The bytes of a mean load."""
    return counts.bytes_loaded[name] / counts.loads[name]


@pytest.mark.parametrize("layout", ["standard", "linear"])
def test_gemm_uses_simdgroup_matrices_and_reuses_its_tiles(metal_rig, layout):
    m, n, k = 128, 192, 64
    case = at_defaults("gemm/tiled", (m, n, k), layout=layout)
    counts = metal_rig.check(case)
    assert counts.matrix_multiplies == m * n * k // 8**3
    assert counts.bytes_loaded["a"] == 2 * m * n * k // case.params["block_n"]
    assert counts.bytes_loaded["b"] == 2 * m * n * k // case.params["block_m"]
    assert width(counts, "a") >= 16
    assert width(counts, "b") >= 16


@pytest.mark.parametrize(
    ("name", "layout"), [("gemm/few_rows", "standard"), ("gemm/few_rows_linear", "linear")]
)
def test_gemm_of_few_rows_reads_b_once_in_vectors(metal_rig, name, layout):
    counts = metal_rig.check(at_defaults(name, (3, 256, 512), layout=layout))
    assert counts.bytes_loaded["b"] == 2 * 256 * 512
    assert counts.loads["b"] == 256 * 512 // 4


@pytest.mark.parametrize(
    ("name", "sizes", "options"),
    [
        ("fused_linear/few_rows", (3, 64, 512), {"gate": True, "residual": True}),
        ("fused_qkv/few_rows", (3, 64, 16, 512), {}),
        ("fused_quant_linear/few_rows_affine4", (3, 64, 512), {"gate": True}),
    ],
)
def test_a_fused_layer_is_one_launch_that_reads_its_weights_once(metal_rig, name, sizes, options):
    case = at_defaults(name, sizes, norm="rms", **options)
    counts = metal_rig.check(case)
    assert (counts.launches, counts.barriers) == (1, 0)
    for weight in (each for each in case.workload.array_inputs if each.name[0] == "w"):
        assert counts.bytes_loaded[weight.name] == case.workload.bytes_of(weight)
        assert width(counts, weight.name) >= 8


@pytest.mark.parametrize(
    ("name", "passes", "barriers"),
    [
        ("softmax/resident", {"x": 1}, 1),
        ("softmax/streaming", {"x": 2}, 1),
        ("rmsnorm/resident", {"x": 1}, 1),
        ("rmsnorm/streaming", {"x": 2}, 1),
        ("layernorm/resident", {"x": 1}, 2),
        ("add_rmsnorm/resident", {"x": 1, "residual": 1, "sums": 0}, 1),
        ("add_rmsnorm/streaming", {"x": 1, "residual": 1, "sums": 1}, 1),
        ("reduce/streaming", {"x": 1}, 1),
        ("swiglu/flat", {"gate": 1, "up": 1}, 0),
    ],
)
@pytest.mark.parametrize("cols", [4096, 4093])
def test_rows_are_read_at_most_twice_in_vectors(metal_rig, name, passes, barriers, cols):
    rows = 3
    counts = metal_rig.check(at_defaults(name, (rows, cols)))
    for array, times in passes.items():
        assert counts.bytes_loaded[array] == times * 2 * rows * cols
        assert counts.loads[array] <= times * rows * (cols // 4 + cols % 4)
    assert (counts.simd_collectives > 0) == (barriers > 0)
    assert (counts.launches, counts.barriers) == (1, barriers * rows)


def test_a_streamed_layernorm_finds_both_moments_in_one_pass(metal_rig):
    case = at_defaults("layernorm/streaming", (3, 20000))
    counts = metal_rig.check(case)
    assert counts.bytes_loaded["x"] == 2 * 3 * (2 * 20000 + case.params["threads"])
    assert width(counts, "x") > 7


@pytest.mark.parametrize("name", [*ROW_KERNELS[::2], "reduce/streaming"])
def test_short_rows_share_a_simdgroup(metal_rig, name):
    rows = 7001
    counts = metal_rig.check(at_defaults(name, (rows, 24)))
    assert counts.barriers == 0
    assert 0 < counts.simd_collectives < rows / 4


def test_reduce_splits_a_few_long_rows_among_many_groups(metal_rig):
    rows, cols = 2, 2**17
    counts = metal_rig.check(at_defaults("reduce/streaming", (rows, cols)))
    groups = counts.barriers
    assert groups >= 8 * rows
    assert counts.bytes_loaded["x"] == 2 * rows * cols + 4 * groups
    assert counts.bytes_stored.total() == 4 * groups + 2 * rows


def test_cross_entropy_reads_the_logits_once_in_many_groups(metal_rig):
    rows, cols = 2, 2**17
    counts = metal_rig.check(at_defaults("cross_entropy/streaming", (rows, cols)))
    groups = counts.bytes_stored["parts"] // 4
    assert groups >= 8 * rows
    assert counts.bytes_loaded["logits"] == 2 * (rows * cols + groups)  # Each reads the label's.
    assert counts.loads["logits"] == rows * cols // 4 + groups
    assert counts.bytes_stored.total() < counts.bytes_loaded["logits"] / 1000


def test_cross_entropy_does_not_read_an_ignored_row(metal_rig):
    def ignore_three(logits, targets):
        targets[:3] = -100

    counts = metal_rig.check(at_defaults("cross_entropy/streaming", (8, 4096)), alter=ignore_three)
    assert counts.bytes_loaded["logits"] == 2 * 5 * (4096 + 1)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_reads_x_once_and_its_angles_once_for_several_heads(metal_rig, interleaved):
    case = at_defaults("rope/shared_angles", (2, 4, 9, 64), interleaved=interleaved)
    counts, size = metal_rig.check(case), 2 * 2 * 4 * 9 * 64
    assert counts.bytes_loaded["x"] == counts.bytes_stored.total() == size
    assert counts.bytes_loaded["cosines"] == size // 2 // case.params["per_thread"]
    assert width(counts, "x") == width(counts, "cosines") == 8


@pytest.mark.parametrize("causal", [False, True])
def test_attention_uses_simdgroup_matrices_and_stores_no_scores(metal_rig, causal):
    heads, seq, dim = 2, 256, 64
    case = at_defaults("attention/flash", (1, heads, 1, seq, dim), causal=causal)
    counts, size = metal_rig.check(case), 2 * heads * seq * dim
    assert counts.launches == 1
    assert counts.bytes_loaded["q"] == counts.bytes_stored.total() == size
    keys, queries = case.params["block_keys"], 8 * case.params["simdgroups"]
    assert counts.threadgroup_bytes == 2 * keys * (2 * dim + 16)  # A tile each of keys and values.

    # What is masked is skipped, but for the tiles on the diagonal.
    multiplied, read = ((seq + tile) // 2 if causal else seq for tile in (keys, queries))
    assert counts.matrix_multiplies == 2 * heads * seq * multiplied * dim // 8**3
    assert counts.bytes_loaded["k"] == counts.bytes_loaded["v"] == size * read // queries
    assert counts.barriers == 2 * heads * (seq // queries) * (read // 8) // (keys // 8)
    assert min(width(counts, name) for name in "qkv") == 16


@pytest.mark.parametrize("heads", [8, pytest.param(32, marks=pytest.mark.slow)])
def test_decoding_reads_a_cache_once_for_its_heads_in_many_groups(metal_rig, heads):
    case = at_defaults("decode_attention/split", (1, heads, 2, 1024, 128))
    counts = metal_rig.check(case)
    assert counts.bytes_loaded["k"] == counts.bytes_loaded["v"] == 2 * 2 * 1024 * 128
    assert (width(counts, "k"), width(counts, "v")) == (8, 16)
    assert counts.matrix_multiplies > 0
    splits = counts.bytes_loaded["q"] // (2 * heads * 128 * case.params["simdgroups"])
    assert (splits, counts.launches) == (8, 2)
    assert counts.bytes_stored.total() == heads * (splits * 4 * (128 + 2) + 2 * 128)


def test_decoding_reads_nothing_past_a_length(metal_rig):
    def shorten(q, k_cache, v_cache, lengths):
        lengths[0] = 70
        k_cache[:, :, 70:] = v_cache[:, :, 70:] = np.nan

    case = at_defaults("decode_attention/split", (1, 8, 2, 1024, 128))
    counts = metal_rig.check(case, alter=shorten)
    assert counts.bytes_loaded["k"] < 2 * 2 * (70 + case.params["step_keys"]) * 128


def test_swiglu_mlp_multiplies_matrices_and_stores_only_the_gated_product(metal_rig):
    m, dim, hidden = 128, 64, 192
    case = at_defaults("swiglu_mlp/tiled", (m, dim, hidden))
    counts, product = metal_rig.check(case), m * dim * hidden
    assert (counts.launches, counts.bytes_stored.total()) == (2, 2 * m * (hidden + dim))
    assert counts.matrix_multiplies == 3 * product // 8**3
    assert counts.bytes_loaded["a"] == 2 * 3 * product // case.params["block_n"]
    assert counts.bytes_loaded["up"] == 2 * product // case.params["block_m"]
    assert counts.bytes_loaded["b"] == 2 * counts.bytes_loaded["up"]
    assert min(width(counts, name) for name in ("a", "b", "up")) >= 16


def test_swiglu_mlp_of_few_rows_reads_each_weight_once_in_vectors(metal_rig):
    m, dim, hidden = 3, 256, 512
    counts = metal_rig.check(at_defaults("swiglu_mlp/few_rows", (m, dim, hidden)))
    assert (counts.launches, counts.bytes_stored.total()) == (2, 2 * m * (hidden + dim))
    assert counts.bytes_loaded["b"] + counts.bytes_loaded["up"] == 2 * 3 * dim * hidden
    assert width(counts, "b") == width(counts, "up") == 8
