"""The text that MLX generates for a kernel, taken apart so that lines can be named."""

import re
from dataclasses import dataclass
from functools import cached_property

USER_PARTS = ("header", "source")

_PARAMETER = re.compile(r"^  (.+) (\w+) \[\[(\w+)", re.MULTILINE)


@dataclass(frozen=True)
class Parameter:
    type: str
    name: str
    is_buffer: bool


@dataclass(frozen=True)
class KernelText:
    name: str
    header: str
    signature: str
    source: str
    instance: str
    """The function to call: its name, with any template arguments."""
    fast_math: bool

    @classmethod
    def split(
        cls, name: str, generated: str, header: str, source: str, fast_math: bool
    ) -> "KernelText":
        before, _, after = generated[len(header) :].rpartition(f"{source}\n}}\n")
        instance = re.search(r"decltype\((.*)\) ", after)
        return cls(name, header, before, source, instance[1] if instance else name, fast_math)

    @cached_property
    def parameters(self) -> list[Parameter]:
        return [
            Parameter(type_, name, attribute == "buffer")
            for type_, name, attribute in _PARAMETER.findall(self.signature)
        ]

    @property
    def buffers(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters if parameter.is_buffer]

    def line(self, part: str, number: int) -> str:
        """The text of a line of "header", "signature" or "source"; empty if there is none."""
        text = {"header": self.header, "signature": self.signature, "source": self.source}
        lines = text.get(part, "").split("\n")
        return lines[number - 1].strip() if 0 < number <= len(lines) else ""
