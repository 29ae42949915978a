from collections.abc import Collection
from pathlib import Path

from autoresearch.backend import Device
from autoresearch.packages.flavour import Flavour


class MlxFlavour(Flavour):
    rig = "autoresearch.backends.metal_mlx.export.rig"
    framework = "mlx"
    operations = "autoresearch.backends.metal_mlx.custom.reading.MlxOperations"
    folder = Path(__file__).parent

    def requirements(self, device: Device, imported: Collection[str]) -> list[str]:
        return ["mlx>=0.32.1"]  # Before that, two kernels of one name could run stale code.

    def left_out(self, device: Device) -> tuple[str, ...]:
        return ("autoresearch.backends.metal_mlx.emulator",) if device.timed else ()

    def variant(self, device: Device) -> str:
        return "mlx-metal"
