"""Times each tuned shape against its baseline as the search did, beside the recorded figures."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from autoresearch.errors import UsageError
from autoresearch.packages.record import FILE

if TYPE_CHECKING:
    from autoresearch.packages.checks.race import Timing

_FOLDER = Path(__file__).resolve().parent.parent


def _words(timing: "Timing") -> str:
    now, then = timing.speedup, timing.recorded
    lines = [
        f"{timing.function}: {timing.workload}",
        f"  now       {timing.time_us:.4g} µs, against {timing.baseline_us:.4g} µs for "
        f"{timing.baseline}: {now.ratio:.3f}× ({now.low:.3f} to {now.high:.3f}), {now.verdict}",
    ]
    if then:
        lines.append(
            f"  recorded  {then.time_us:.4g} µs, against {then.baseline_us:.4g} µs for "
            f"{then.baseline}: {then.speedup.ratio:.3f}×, on {timing.recorded_on}"
        )
    lines.append(
        f"  on the host, a call takes {timing.host_us:.3g} µs to return, and the baseline's "
        f"{timing.baseline_host_us:.3g}"
    )
    return "\n".join([*lines, *(f"  note: {note}" for note in timing.notes)])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each shape")
    options = parser.parse_args()
    environment = json.loads((_FOLDER / FILE).read_bytes())["environment"]
    if not environment.items() <= os.environ.items():  # Some count only as a process starts.
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | environment)

    import msgspec

    from autoresearch.packages.checks.race import race
    from autoresearch.packages.checks.subject import Export

    try:
        for subject in Export(_FOLDER).subjects:
            timing = race(subject)
            print(msgspec.json.encode(timing).decode() if options.json else _words(timing))
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
