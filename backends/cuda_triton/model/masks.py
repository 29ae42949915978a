"""Keeps transformers from building an attention mask that hides nothing, or only the future.

It leaves such a mask out when it runs eagerly, but not when it is traced or captured, and a mask
rules out the fast attention kernels: the library's, for every contender, and ours.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, sdpa_mask

_LOCK = threading.Lock()
_users = 0


@contextlib.contextmanager
def only_where_needed() -> Iterator[None]:
    """The table is the process's, so it is put back only when the last thread is done."""
    global _users
    with _LOCK:
        _users += 1
        if ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] is sdpa_mask:
            ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] = _mask
    try:
        yield
    finally:
        with _LOCK:
            _users -= 1
            if not _users and ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] is _mask:
                del ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]


def _mask(
    *, allow_is_causal_skip: bool = True, allow_is_bidirectional_skip: bool = False, **given: Any
) -> Any:
    """Decides from sizes alone, so it never waits for the card either."""
    window, offset, keys = given.get("local_size"), given.get("q_offset", 0), given["kv_length"]
    if given.get("attention_mask") is None and (window is None or keys < window):
        if allow_is_bidirectional_skip:
            return None
        square = not hasattr(offset, "shape") and offset == 0 and given["q_length"] == keys
        if allow_is_causal_skip and square:
            return None
    return sdpa_mask(**given, allow_is_causal_skip=False)
