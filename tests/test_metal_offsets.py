"""The shipped Metal kernels reach past 32-bit offsets.

No such array is allocated. A kernel is edited to see the real arrays as the end of huge ones: its
pointers move back by imaginary rows, and its position in the grid moves on by as many.
"""

import pytest

from autoresearch.backends.metal_mlx import emulator

from .metal_rig import KERNELS, at_defaults

SKIPPED = 2**27
COLS = 4093


def huge(name, sizes, moved, *, axis="y", per_group=1, shaped=None, **options):
    """`moved` gives the length of a row of each array that gets imaginary ones.

    `shaped` names the array whose first axis tells the kernel how many rows there are.
    """
    assert SKIPPED * min(length for length in moved.values() if length > 1) > 2**32
    case = at_defaults(name, sizes, **options)
    position = "thread" if name.startswith("rope") else "threadgroup"
    prelude = [f"{array} -= {SKIPPED * length}L;" for array, length in moved.items()]
    prelude.append(f"{position}_position_in_grid.{axis} += {SKIPPED // per_group};")
    if shaped:
        prelude.append(f"int huge[4] = {{{SKIPPED}}};")
        prelude.append(f"for (int i = 0; i < {shaped}_ndim; i++) huge[i] += {shaped}_shape[i];")

    def edit(source):
        before, opening, after = source.partition('\nSOURCE = """\n')
        body = after.replace(f"{shaped}_shape", "huge")
        return before + opening + "\n".join(prelude) + "\n" + body

    return pytest.param(case, edit, id=name)


def cases():
    for task in ("softmax", "rmsnorm", "layernorm", "add_rmsnorm"):
        arrays = ["x", "y", "residual", "sums"] if task == "add_rmsnorm" else ["x", "y"]
        for kind in ("resident", "streaming"):
            yield huge(f"{task}/{kind}", (3, COLS), dict.fromkeys(arrays, COLS), shaped="x")
    yield huge("reduce/streaming", (3, COLS), {"x": COLS, "y": 1}, shaped="x")
    yield huge("cross_entropy/streaming", (3, COLS), {"logits": COLS, "targets": 1, "parts": 1})
    yield huge("swiglu/flat", (3, 2048), dict.fromkeys(["gate", "up", "y"], 2048), shaped="gate")
    moved = dict.fromkeys("xy", 5 * 22)
    yield huge("rope/shared_angles", (3, 1, 5, 22), moved, axis="z", per_group=4, shaped="x")
    yield huge("attention/flash", (2, 1, 1, 9, 40), dict.fromkeys("qkvo", 9 * 40), axis="z")
    moved = {"q": 40, "k": 9 * 40, "v": 9 * 40, "lengths": 1, "o": 40}
    yield huge("decode_attention/split", (2, 1, 1, 9, 40), moved, axis="z")

    for name, sizes, n in (
        ("gemm/tiled", (70, 67, 45), 67),
        ("swiglu_mlp/tiled", (250, 45, 45), 45),
    ):
        params = KERNELS[name].defaults
        per_group = params["block_m"] * params["band"]
        yield huge(name, sizes, {"a": 45, "c": n}, axis="z", per_group=per_group, shaped="a")
    params = KERNELS["gemm/few_rows_linear"].defaults
    per_group = params["columns"] * params["simdgroups"]
    yield huge(
        "gemm/few_rows_linear", (1, 67, 45), {"b": 45, "c": 1},
        per_group=per_group, shaped="b", layout="linear",
    )  # fmt: skip

    for name, k, moved, lanes in (
        ("fused_linear/few_rows", 45, {"w": 45}, 1),
        ("fused_quant_linear/few_rows_affine4", 4096, {"w": 512, "scales": 64, "offsets": 64}, 2),
    ):
        per_group = KERNELS[name].defaults["streams"] * KERNELS[name].defaults["simdgroups"] * lanes
        yield huge(name, (1, 19, k), moved | {"y": 1}, per_group=per_group, shaped="w")

    params = KERNELS["quant_matmul/few_rows_q6_k"].defaults
    per_group = params["columns"] * params["simdgroups"] * 32 // params["lanes"]
    moved = {"w": 210, "y": 1}
    yield huge("quant_matmul/few_rows_q6_k", (1, 67, 256), moved, per_group=per_group, shaped="w")
    name, moved = "quant_matmul/skinny_affine4", {"w": 512, "scales": 64, "biases": 64, "y": 1}
    yield huge(name, (1, 19, 4096), moved, per_group=KERNELS[name].defaults["columns"], shaped="w")
    name, moved = "quant_matmul/tiled_q4_0", {"x": 64, "y": 67}
    per_group = KERNELS[name].defaults["block_m"]
    yield huge(name, (70, 67, 64), moved, axis="z", per_group=per_group, shaped="x")


@pytest.mark.slow
@pytest.mark.parametrize(("case", "edit"), list(cases()))
def test_offsets_past_32_bits(metal_rig, case, edit):
    metal_rig.check(case, edit=edit)
    with pytest.raises(emulator.KernelFault, match="out-of-bounds"):
        metal_rig.check(case, edit=lambda source: edit(source).replace("size_t", "uint"))
