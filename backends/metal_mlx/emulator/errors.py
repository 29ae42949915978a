"""What the emulator raises. What a Mac would refuse too is raised in MLX's own words."""

MOST_THREADS = 1024
MOST_THREADGROUP_BYTES = 32768


class KernelFault(RuntimeError):
    """The kernel is wrong: it did something whose result Metal leaves undefined."""


class CannotEmulate(RuntimeError):
    """The kernel may well be right, but the emulator cannot run it."""

    def __str__(self) -> str:
        return f"the emulator cannot run this: {super().__str__()}"


def compile_error(diagnostics: str) -> RuntimeError:
    return RuntimeError(
        f"[metal::Device] Unable to build metal library from source\n{diagnostics}\n"
    )


def too_much_threadgroup_memory(kernel: str, size: int) -> RuntimeError:
    return RuntimeError(
        f"[metal::Device] Unable to load kernel {kernel}\nThreadgroup memory size ({size}) "
        f"exceeds the maximum threadgroup memory allowed ({MOST_THREADGROUP_BYTES})\n"
    )


def too_many_threads(count: int) -> ValueError:
    # The doubled space is MLX's.
    return ValueError(
        f"Thread group size ({count}) is greater than  the maximum allowed threads per "
        f"threadgroup ({MOST_THREADS})."
    )
