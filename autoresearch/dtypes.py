"""The floating-point formats that tasks come in, and the integers of some operands."""

from dataclasses import dataclass

from autoresearch.errors import unknown


@dataclass(frozen=True)
class DType:
    bytes: int
    epsilon: float
    """The gap between 1 and the next number."""
    largest: float
    negligible: float
    """An absolute error that counts as one rounding: devices may flush subnormals to zero."""

    @property
    def least_scale(self) -> float:
        """Under this magnitude, a rounding to the dtype no longer shrinks with the value."""
        return self.negligible / self.epsilon


DTYPES = {
    "float16": DType(2, 2.0**-10, 65504.0, 2.0**-24),
    "bfloat16": DType(2, 2.0**-7, (2 - 2.0**-7) * 2.0**127, 1e-30),
    "float32": DType(4, 2.0**-23, (2 - 2.0**-23) * 2.0**127, 1e-30),
}
TF32 = "tf32"
"""No array's format, but an arithmetic with a tolerance and a ceiling of its own."""

_INTEGERS = {"bool": 1, "uint8": 1, "int8": 1, "int16": 2, "int32": 4, "uint32": 4, "int64": 8}
BYTES = {name: kind.bytes for name, kind in DTYPES.items()} | _INTEGERS

_SPELLINGS = {
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "f32": "float32",
    "float": "float32",
}


def canonical_dtype(spelling: str) -> str:
    name = spelling.strip().lower().removeprefix("torch.")
    name = _SPELLINGS.get(name, name)
    if name not in DTYPES:
        raise unknown("dtype", spelling, DTYPES)
    return name
