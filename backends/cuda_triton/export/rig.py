"""Runs an export's checks on the card, or without one in Triton's interpreter."""

import os

import torch

from autoresearch.backend import Device, Runtime


def open_rig(device: Device) -> tuple[Runtime, bool]:
    if torch.cuda.is_available():
        from ..runtime import CardRuntime

        return CardRuntime(), True
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it is imported.
    from ..interpreter import InterpreterRuntime

    return InterpreterRuntime(device.traits, device.versions.get("architecture")), False
