"""Which trial status each of MLX's errors is. It raises only built-in types, so words decide."""

from autoresearch.trial import Status

from .gpu import Gpu

# The first match counts. A compiler's message quotes the kernel's text, so it comes first.
_PHRASES = {
    "Unable to build metal library from source": Status.COMPILE_ERROR,
    "exceeds the maximum threadgroup memory": Status.UNFIT,
    "maximum allowed threads per threadgroup": Status.UNFIT,
    "exceeds available": Status.UNFIT,  # Stack space or registers.
    "[metal::Device] Unable to load": Status.COMPILE_ERROR,
    "[metal::Device] Metal math mode": Status.COMPILE_ERROR,
    "[metal::malloc]": Status.OUT_OF_MEMORY,
    "[malloc] Unable to allocate": Status.OUT_OF_MEMORY,
    # These end the driver's own text, after "[METAL] Command buffer execution failed".
    "ErrorOutOfMemory": Status.OUT_OF_MEMORY,
    "ErrorTimeout": Status.TIMEOUT,
    "ErrorHang": Status.TIMEOUT,
    "ErrorImpactingInteractivity": Status.TIMEOUT,
    "ErrorPageFault": Status.WRONG,
}


def classify(gpu: Gpu, error: BaseException) -> Status:
    for kind, status in gpu.errors.items():
        if isinstance(error, kind):
            return status
    matches = (status for phrase, status in _PHRASES.items() if phrase in str(error))
    return next(matches, Status.RUNTIME_ERROR)
