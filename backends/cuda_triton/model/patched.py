"""What `autoresearch.apply` returns for a PyTorch model."""

import dataclasses
import functools
import threading
import warnings
from typing import Any

import torch
from torch.jit._trace import is_tracing

from autoresearch.errors import UsageError
from autoresearch.model.kit import Kit
from autoresearch.model.scenario import DECODE, FORWARD, PREFILL, Scenario

from .compiling import Way, inference, is_compiled
from .forward import Forward, is_plain, tensors
from .loading import dtype_of, fitted, is_transformers
from .watchful import Snapshot


def patch(model: Any, kit: Kit, scenario: Scenario) -> Any:
    """A twin of the same class that shares all of the model's state. The model is not changed."""
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"this run is for a PyTorch module, and not for a {type(model).__name__}")
    if isinstance(model, _Twin):
        model = model.original
    kind, router = type(model), _Router(model, kit, scenario)
    members: dict[str, Any] = {
        "original": property(lambda _: model),
        "kernel_calls": property(lambda _: {p.label: p.calls for p in kit.pieces.values()}),
        "forward": _method(kind.forward, router.forward),
        # transformers finds a model's settings by these, and saves its name.
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
    }
    if is_transformers(model) and hasattr(kind, "_sample"):
        members["_sample"] = _method(kind._sample, router.sample)  # The loop under `generate`.
    twin: Any = object.__new__(type(kind.__name__, (_Twin, kind), members))
    object.__setattr__(twin, "__dict__", vars(model))
    if reason := router.hindrance():
        warnings.warn(f"the model takes its original path for as long as {reason}", stacklevel=5)
    return twin


class _Twin:
    """Copies and pickles are of the original, since graphs belong to one process and one memory."""

    original: Any

    def __reduce_ex__(self, protocol: Any) -> Any:
        kind: Any = type(self.original)
        return object.__new__, (kind,), kind.__getstate__(self)


def _method(usual: Any, route: Any) -> Any:
    @functools.wraps(usual)  # Libraries read its signature.
    def method(self: _Twin, /, *args: Any, **kwargs: Any) -> Any:
        if vars(self) is not vars(self.original):  # Another of its class, such as a slice of it.
            return usual(self, *args, **kwargs)
        return route(args, kwargs)

    return method


class _Router:
    """Sends each call down the fast path if that is sure to be right, and else to the original."""

    def __init__(self, model: Any, kit: Kit, scenario: Scenario) -> None:
        self._model, self._kit, self._scenario = model, kit, fitted(scenario, model)
        self._dtypes = {site.dtype for sites in kit.sites.values() for site in sites}
        self._whole = next((phase for phase in (FORWARD, PREFILL) if phase in kit.sites), "")
        """The phase whose kernels serve a call of `forward`."""
        self._lock, self._generating = threading.RLock(), False
        self._device: torch.device | None = None
        self._stream: torch.cuda.Stream | None = None
        self._parts: dict[str, Any] = {}
        self._take_stock()

    def hindrance(self) -> str | None:
        if not self._snapshot.holds():
            self._take_stock()
        return self._hindrance

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch.compiler.is_compiling() and self._whole and is_plain((args, kwargs)):
            inputs = tensors((args, kwargs))
            with self._lock:
                if self._is_open() and self._takes(inputs):
                    self._follow_last_call()
                    with inference():
                        return self._forward()((args, self._without_idle_mask(args, kwargs)))
        return self._model.forward(*args, **kwargs)

    def sample(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        from . import generation

        model = self._model
        with self._lock:
            # A logits processor may itself generate, while the cache is in use.
            free = DECODE in self._kit.sites and not self._generating and self._is_open()
            if free and (wanted := generation.request(model, *args, **kwargs)):
                if DECODE not in self._parts:
                    ways = self._way(PREFILL), self._way(DECODE)
                    self._parts[DECODE] = generation.Generator(model, *ways, self._scenario)
                self._follow_last_call()
                self._generating = True
                try:
                    with inference():
                        return self._parts[DECODE](wanted)
                finally:
                    self._generating = False
        return model._sample(*args, **kwargs)

    def _follow_last_call(self) -> None:
        """It may still be running, on another stream and in the same buffers."""
        if self._device and self._device.type == "cuda":
            last, self._stream = self._stream, torch.cuda.current_stream()
            if last is not None and last != self._stream:
                self._stream.wait_stream(last)

    def _take_stock(self) -> None:
        snapshot = self._snapshot = Snapshot(self._model)
        for part in self._parts.values():
            part.drop_graphs()
        weights, dtype = snapshot.weights, str(dtype_of(self._model)).removeprefix("torch.")
        devices = {each.device for each in weights} or {_current_device()}
        self._hindrance = None
        if snapshot.training:
            self._hindrance = "it is in training mode: call its eval()"
        elif is_compiled(self._model):
            self._hindrance = "it is compiled: leave out torch.compile, since `apply` compiles it"
        elif snapshot.hooked:
            self._hindrance = "it has hooks"
        elif "forward" in vars(self._model):
            self._hindrance = "its forward is replaced, as a device_map's hooks do"
        elif len(devices) > 1 or not all(each.is_cuda for each in weights):
            self._hindrance = "it is not wholly on one GPU"
        elif weights and self._dtypes and dtype not in self._dtypes:
            wanted = " or ".join(sorted(self._dtypes))
            self._hindrance = f"it is {dtype}: load it in {wanted}, as the run did"
        elif objection := self._objection():
            self._hindrance = objection
        elif devices != {self._device}:
            (self._device,), self._parts = devices, {}

    def _objection(self) -> str | None:
        model = self._model
        if getattr(model, "hf_quantizer", None):
            return "it is quantised"
        if not (is_transformers(model) and hasattr(model, "_sample") and DECODE in self._kit.sites):
            return None
        from .decoding import objection

        return objection(model)

    def _is_open(self) -> bool:
        if self.hindrance() or self._device is None or torch.is_autocast_enabled(self._device.type):
            return False
        if self._device.type != "cuda":
            return True
        return self._device == _current_device() and not torch.cuda.is_current_stream_capturing()

    def _takes(self, inputs: list[torch.Tensor]) -> bool:
        if is_tracing() or not all(map(self._is_ordinary, inputs)):
            return False
        learning = (each.requires_grad for each in (*inputs, *self._snapshot.weights))
        return not (torch.is_grad_enabled() and any(learning))

    def _is_ordinary(self, tensor: torch.Tensor) -> bool:
        wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        dense = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        return dense and not (wrapped or tensor.is_nested) and tensor.device == self._device

    def _without_idle_mask(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """A tokenizer's mask of ones, which eager transformers drops too, would slow attention."""
        model, mask = self._model, kwargs.get("attention_mask")
        if not is_transformers(model) or model.main_input_name != "input_ids":
            return kwargs
        if len(args) > 1 or kwargs.get("position_ids") is not None:
            return kwargs  # With no mask, a jump in the positions would begin another sequence.
        ids = args[0] if args else kwargs.get("input_ids")
        if not (torch.is_tensor(mask) and torch.is_tensor(ids) and mask.shape == ids.shape):
            return kwargs
        # Given no mask, a few models make one from their padding token.
        pad = getattr(model.config, "pad_token_id", None)
        idle = ((mask == 1) & (ids != (-1 if pad is None else pad))).all()
        return {k: v for k, v in kwargs.items() if k != "attention_mask"} if idle else kwargs

    def _forward(self) -> Forward:
        if FORWARD not in self._parts:
            assert self._device
            way = self._way(self._whole)
            self._parts[FORWARD] = Forward(self._model.forward, way, self._device)
        forward: Forward = self._parts[FORWARD]
        return forward

    def _way(self, phase: str) -> Way:
        assert self._device
        if phase not in self._kit.sites:
            return Way(capture=False)
        way = Way.of_kit(self._kit, phase, inductor=self._device.type == "cuda")
        return dataclasses.replace(way, forgiving=True)


def _current_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
