"""What every framework says and does alike about a model from the hub, or from a folder."""

import json
from pathlib import Path

from autoresearch.errors import UsageError
from autoresearch.text import in_one_line

KINDS = "give a hub name, a folder with a config.json, FILE.py:FUNCTION or FILE.gguf"
VECTOR_NOISE = 0.05
"""For random weights: biases of 0 and gains of 1 would hide a kernel that skips them."""


def check_config(path: Path) -> None:
    """As strictly as the libraries read it, but they do not say what is wrong."""
    try:
        config = json.loads(path.read_text(encoding="utf-8"))
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}") from None
    except ValueError as error:
        mend = "mend it, and save it as plain JSON in UTF-8, with no byte order mark"
        raise UsageError(f"{path} cannot be read ({error}): {mend}") from None
    if not (isinstance(config, dict) and config.keys() & {"model_type", "auto_map", "model_file"}):
        raise UsageError(f'{path} names no model_type: it needs a line like "model_type": "llama"')


def needs_remote_code(source: str) -> UsageError:
    return UsageError(
        f"{source} needs its own Python code to be run: read that code, and if you trust it, "
        "add model.trust_remote_code=true"
    )


def bad_weights(problem: str) -> UsageError:
    return UsageError(
        f"{problem}: mend that, or tune the architecture alone with model.random_weights=true"
    )


def not_fetched(source: str, error: Exception) -> UsageError:
    """For a hub name."""
    if "gated repo" in str(error) and "Repository Not Found" not in str(error):
        return UsageError(f"{source} is gated: ask for access on the hub, and run `hf auth login`")
    return UsageError(
        f"there is no folder {source}, and the hub has no such model or cannot be reached "
        f"({in_one_line(error)}): {KINDS}"
    )
