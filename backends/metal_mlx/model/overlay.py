"""A module with a few of its names replaced, for one user of it."""

from typing import Any


class Overlay:
    def __init__(self, module: object, **replaced: object) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
