from collections.abc import Collection
from pathlib import Path

from autoresearch.backend import Device
from autoresearch.packages.flavour import Flavour, at_least


class TorchFlavour(Flavour):
    rig = "autoresearch.backends.cuda_triton.export.rig"
    framework = "torch"
    operations = "autoresearch.backends.cuda_triton.custom.reading.TorchOperations"
    folder = Path(__file__).parent

    def requirements(self, device: Device, imported: Collection[str]) -> list[str]:
        # torch for AMD's cards brings a Triton of its own, under another name.
        triton = "triton" in imported and device.traits["capability"] > 0
        nvrtc = ["cuda-bindings>=12.9", "cuda-pathfinder>=1.3"] if "cuda" in imported else []
        return [at_least("torch", device), *[at_least("triton", device)] * triton, *nvrtc]

    def variant(self, device: Device) -> str:
        return "torch-cuda" if device.traits["capability"] else "torch-rocm"
