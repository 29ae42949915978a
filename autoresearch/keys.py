"""Keeps API keys out of what is stored or shown. They live only in the environment."""

import os
import re

from autoresearch.errors import UsageError

_WORDS = "key|token|secret|password|credentials?|auth|authorization"
_SECRET_NAME = re.compile(rf"({_WORDS})(_id)?$", re.IGNORECASE)
# In an address, or in a dict that is still the text of an override.
_SECRET_INSIDE = re.compile(rf"//[^/]*@|[?&{{,] *[\w-]*({_WORDS}) *[=:]", re.IGNORECASE)
_SHORTEST = 8


def without_keys(text: str, variable: str | None = None) -> str:
    """Blanks the values of `variable`, and of all whose names sound secret."""
    for name, value in os.environ.items():
        if (name == variable or _SECRET_NAME.search(name)) and len(value.strip()) >= _SHORTEST:
            text = text.replace(value.strip(), "[key]")
    return text


def refuse_keys(setting: str, value: object) -> None:
    """The configuration is stored with the run, so it may not hold one. Never echoes the value."""
    if isinstance(value, dict | list):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            refuse_keys(f"{setting}.{name}", inner)
    elif isinstance(value, str) and (
        _SECRET_NAME.search(setting) or _SECRET_INSIDE.search(value) or without_keys(value) != value
    ):
        raise UsageError(
            f"{setting} would store a key with the run: put it in the provider's environment "
            "variable, or in one that llm.api_key_env names"
        )
