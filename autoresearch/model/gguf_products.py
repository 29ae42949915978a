"""The matrix products of one token, told from the names and shapes of a GGUF file's tensors."""

import re
from collections.abc import Iterator

from autoresearch.model.gguf_file import Contents, Tensor
from autoresearch.model.inventory import Inventory, Omission, Operation, StoredInput, merged, stamp

TASK = "quant_matmul"

_EMBEDDING, _OUTPUT = "token_embd.weight", "output.weight"
_TABLE = re.compile(r"(.*[._])?((token|position|pos)_embd|token_types|embedding|rel_b)(\.weight)?")
_EXPERTS = re.compile(r".*_(ch)?exps(\..*)?")
_LAYER = re.compile(r"blk\.(\d+)\.")


def inventory(contents: Contents, tokens: list[int]) -> Inventory:
    stamps = {path: stamp(path) for path in contents.paths}
    alike: dict[tuple[int, int, str], list[StoredInput]] = {}
    omissions = []
    for tensor, omission in _sorted_out(contents):
        if omission:
            omissions.append(omission)
            continue
        (k, n), path = tensor.axes, tensor.path
        stored = StoredInput("w", tensor.name, str(path), tensor.offset, tensor.bytes, stamps[path])
        alike.setdefault((n, k, tensor.type.lower()), []).append(stored)
    operations = [
        Operation({"n": n, "k": k, "format": kind}, {m: {"m": m} for m in tokens}, weights)
        for (n, k, kind), weights in alike.items()
    ]
    parts = f" in {len(contents.paths)} parts" if len(contents.paths) > 1 else ""
    return Inventory(
        source=str(contents.paths[0]),
        fingerprint=contents.fingerprint(),
        description=f"{_architecture(contents)}, {len(contents.tensors)} tensors{parts}",
        task=TASK,
        tokens=tokens,
        operations=sorted(operations, key=lambda operation: -operation.bytes),
        omissions=merged(omissions),
    )


def _sorted_out(contents: Contents) -> Iterator[tuple[Tensor, Omission | None]]:
    """Each tensor, with why it is not the matrix of a quantised product if it is not."""
    architecture = _architecture(contents)

    def number(key: str, usual: int = 0) -> int:
        value = contents.metadata.get(f"{architecture}.{key}")
        return value if isinstance(value, int) and value >= 0 else usual

    encoder = not number("attention.causal", 1) or architecture.endswith("encoder")
    tied = not encoder and all(tensor.name != _OUTPUT for tensor in contents.tensors)
    drafting, layers = number("nextn_predict_layers"), number("block_count")
    for tensor in contents.tensors:
        name, axes, read, reason = tensor.name, tensor.axes, tensor.bytes, None
        layer = _LAYER.match(name)
        if not all(axes):
            reason = "empty tensors"
        elif layer and layers > drafting > 0 and int(layer[1]) >= layers - drafting:
            reason, read = "layers that only draft further tokens", 0
        elif len(axes) == 1:
            reason = "vectors, such as norms and biases"
        elif _TABLE.fullmatch(name) and not (tied and name == _EMBEDDING):
            reason, read = "embedding tables, of which a token looks up one row", read // axes[1]
        elif _EXPERTS.fullmatch(name) and (len(axes) > 2 or tensor.block == 1):
            used = min(number("expert_used_count") or axes[-1], axes[-1])
            reason = f"experts, of which a token uses {used} in {axes[-1]}"
            read = read * used // axes[-1]
        elif len(axes) > 2:
            reason = "tensors of three or four axes"
        elif tensor.block == 1:
            reason = f"unquantised matrices ({tensor.type})"
        elif tensor.block is None:
            reason = f"type {tensor.type}, which the installed gguf package does not know"
        yield tensor, Omission(reason, [name], read) if reason else None


def _architecture(contents: Contents) -> str:
    return str(contents.metadata.get("general.architecture") or "no named architecture")
