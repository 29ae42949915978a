"""What a sweep needs of submitit and Slurm beyond Hydra's launcher, on both sides of the queue."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import time
from collections.abc import Iterator
from typing import Any

from hydra.core.utils import JobReturn, JobStatus

EXECUTOR = "SUBMITIT_EXECUTOR"
_QUEUE_POLL_S = 60


@dataclasses.dataclass(frozen=True)
class Submitted:
    """A job of submitit's that returns its failure, where that would raise it."""

    job: Any

    def results(self) -> list[JobReturn]:
        if self._ends() and self.job.exception() is None:
            return list(self.job.results())
        cause = f"it ended as {self.job.state} with no result: see {self.job.paths.stderr}"
        return [JobReturn(status=JobStatus.FAILED, _return_value=RuntimeError(cause))]

    def _ends(self) -> bool:
        """False if it has left Slurm's queue, and submitit would wait for it for ever.

        That is so on a cluster with no accounting, and on one whose pre-emption cancels.
        """
        from submitit import SlurmJob

        gone, due = False, time.monotonic() + _QUEUE_POLL_S
        while not self.job.done():
            time.sleep(1)
            if isinstance(self.job, SlurmJob) and time.monotonic() > due:
                if gone:  # A shared disk has had one period to show the result.
                    return False
                gone, due = _has_left_the_queue(self.job.job_id), time.monotonic() + _QUEUE_POLL_S
        return True


def _has_left_the_queue(job_id: str) -> bool:
    listed = subprocess.run(["squeue", "--noheader", "-j", job_id], capture_output=True, text=True)
    return "Invalid job id" in listed.stderr if listed.returncode else not listed.stdout.strip()


class _Evicted(KeyboardInterrupt):
    pass


@contextlib.contextmanager
def stopping_when_evicted() -> Iterator[None]:
    """Slurm pre-empts with SIGTERM, which submitit ignores and which kills the job's workers.

    The job must neither blame its kernels for that nor return, which would end the wait for it.
    So it stops, and stays until Slurm kills it or has submitit queue it again.
    """
    if not {EXECUTOR, "SLURM_JOB_ID"} <= os.environ.keys():
        yield
        return

    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, usual)  # It comes more than once.
        raise _Evicted

    usual = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    except _Evicted:
        while True:
            signal.pause()
    finally:
        signal.signal(signal.SIGTERM, usual)
