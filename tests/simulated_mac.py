"""The Metal backend as it runs on a Mac, with the emulator for its launch and a made-up clock."""

import dataclasses
import time

from autoresearch.backends.metal_mlx.backend import MetalMlx

EVAL_S = 0.25e-3
M1 = {
    "device_name": "Apple M1",
    "architecture": "applegpu_g13g",
    "max_buffer_length": 4 << 30,
    "max_recommended_working_set_size": 5726633984,
    "memory_size": 8 << 30,
    "resource_limit": 499000,
}


class Clock:
    """Moves when arrays are evaluated, by a fixed cost and a cost for each, and never else."""

    def __init__(self, evaluate, array_s):
        self.now = 0.0
        self.array_s = array_s
        self._evaluate = evaluate

    def __call__(self):
        return self.now

    def evaluate(self, *arrays):
        self._evaluate(*arrays)
        count = sum(len(item) if isinstance(item, list) else 1 for item in arrays)
        self.now += EVAL_S + count * self.array_s


class Unchecked(MetalMlx):
    """Untimed, and so at small sizes, but guarding a kernel's outputs as it must on a Mac."""

    @property
    def folder(self):
        return MetalMlx().folder

    def emulated_gpu(self):
        return dataclasses.replace(super().emulated_gpu(), checks_memory=False)


@dataclasses.dataclass(frozen=True)
class SimulatedMac(MetalMlx):
    """A library's call takes `call_s`, and a candidate's is `gain` times as fast."""

    gain: float = 1.0
    call_s: float = 0.2
    memory_gb: float = 0.25
    tests_itself: bool = False
    """It costs a compile."""

    @property
    def folder(self):
        return MetalMlx().folder

    def is_present(self):
        return True

    def environment(self, cache):
        # On the CPU, `mx.compile` would call a C++ compiler.
        return super().environment(cache) | {"MLX_DISABLE_COMPILE": "1"}

    def device_info(self):
        return M1 | {"memory_size": int(self.memory_gb * 2**30)}

    def self_test(self):
        if self.tests_itself:
            super().self_test()

    def apple_gpu(self):
        import mlx.core as mx

        if not isinstance(clock := getattr(mx.eval, "__self__", None), Clock):
            clock = Clock(mx.eval, self.call_s)
            mx.eval = clock.evaluate
        emulated = self.emulated_gpu()

        def metal_kernel(*arguments, **definition):
            kernel = emulated.metal_kernel(*arguments, **definition)

            def launch(**keywords):
                clock.array_s, before = self.call_s / self.gain, clock.now
                start = time.perf_counter()
                outputs = kernel(**keywords)
                # The parent's own clock sees the emulation, and would take it for hidden work.
                clock.now = before + time.perf_counter() - start
                return outputs

            return launch

        changes = {"metal_kernel": metal_kernel, "clock": clock, "errors": emulated.errors}
        return dataclasses.replace(super().apple_gpu(), **changes)
