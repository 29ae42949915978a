"""Make GPU kernels faster unattended: propose, compile, verify, time, keep or revert, record."""

from pathlib import Path

__version__ = "0.1.0"

# In a checkout, backends/, tasks/ and conf/ lie beside this package; a wheel holds them inside it.
if not (Path(__file__).parent / "conf").is_dir():
    __path__.append(str(Path(__file__).parent.parent))
