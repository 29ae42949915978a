"""What a process that loads candidates gives up first. docs/containment.md states the limits."""

import ctypes
import errno
import json
import os
import platform
import resource
import struct
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

_LARGEST_FILE = 1 << 30
_PR_SET_SECCOMP, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 22, 36, 38
_LANDLOCK_CREATE, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT = 444, 445, 446
_WRITE_FILE = 1 << 1
_SCOPE_SIGNAL = 1 << 1
# For each machine: its audit number, and the number of socket().
_SYSCALLS = {"x86_64": (0xC000003E, 41), "aarch64": (0xC00000B7, 198)}
_IO_URING_SETUP = 425
_X32_CALLS = 0x40000000
_CS_DARWIN_USER_TEMP_DIR, _CS_DARWIN_USER_CACHE_DIR = 65537, 65538


@dataclass(frozen=True)
class Containment:
    in_force: list[str]
    missing: list[str]


def contain(writable: Sequence[Path], *, fenced: bool = True) -> Containment:
    """Applies all that the system offers. What fails to start is reported, and stops nothing."""
    measures: dict[str, Callable[[], None]] = {"no core dumps or files over 1 GiB": _limit_files}
    if fenced and sys.platform == "linux":
        measures["no network (seccomp)"] = _refuse_sockets
        measures["no writes outside scratch (Landlock)"] = lambda: _landlock(writable)
    elif fenced and sys.platform == "darwin":
        measures["no network, no writes outside scratch (sandbox)"] = lambda: _seatbelt(writable)
    result = Containment([], [])
    for name, apply in measures.items():
        try:
            apply()
        except (OSError, ValueError, AttributeError) as error:
            result.missing.append(f"{name}: {error}")
        else:
            result.in_force.append(name)
    return result


def _limit_files() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    soft, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    if soft == resource.RLIM_INFINITY or soft > _LARGEST_FILE:
        resource.setrlimit(resource.RLIMIT_FSIZE, (_LARGEST_FILE, _LARGEST_FILE))


def _libc(function: str, *arguments: int | bytes | None) -> int:
    wide = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*wide)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _refuse_sockets() -> None:
    _libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _libc("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # So that a double fork is still noticed.
    if platform.machine() not in _SYSCALLS:
        raise ValueError(f"no filter for {platform.machine()}")
    machine, socket_call = _SYSCALLS[platform.machine()]
    load, if_equal, if_at_least, give = 0x20, 0x15, 0x35, 0x06
    program = [  # Operation, steps skipped if true, steps skipped if false, operand.
        (load, 0, 0, 4),
        (if_equal, 0, 5, machine),
        (load, 0, 0, 0),
        (if_at_least, 3, 0, _X32_CALLS),
        (if_equal, 2, 0, socket_call),
        (if_equal, 1, 0, _IO_URING_SETUP),
        (give, 0, 0, 0x7FFF0000),
        (give, 0, 0, 0x00050000 | errno.EACCES),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    _libc("prctl", _PR_SET_SECCOMP, 2, header, 0, 0)


def _landlock(writable: Sequence[Path]) -> None:
    _libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    version = _libc("syscall", _LANDLOCK_CREATE, None, 0, 1)
    # Bits 4 to 12 remove and make files; 13 (version 2) moves them; 14 (version 3) truncates.
    changes = _WRITE_FILE | sum(1 << bit for bit in range(4, 12 + min(version, 3)))
    handled = struct.pack("QQQ", changes, 0, _SCOPE_SIGNAL if version >= 6 else 0)
    ruleset = _libc("syscall", _LANDLOCK_CREATE, handled, len(handled), 0)
    # GPU drivers reopen their device files, and name their threads through /proc.
    patterns = ("null", "zero", "nvidia*", "dri", "kfd", "dxg")
    system = [path for pattern in patterns for path in Path("/dev").glob(pattern)]
    rules = dict.fromkeys([*system, Path("/proc/self/task")], _WRITE_FILE)
    for path, access in (rules | dict.fromkeys(writable, changes)).items():
        descriptor = os.open(path, os.O_PATH)
        _libc("syscall", _LANDLOCK_ADD_RULE, ruleset, 1, struct.pack("=Qi", access, descriptor), 0)
        os.close(descriptor)
    _libc("syscall", _LANDLOCK_RESTRICT, ruleset, 0)
    os.close(ruleset)


def _seatbelt(writable: Sequence[Path]) -> None:
    """The call that `sandbox-exec` makes, made here so that it comes after the device is open."""
    # Apple's compilers keep their caches in these two, whatever HOME and TMPDIR say.
    cache, temporary = map(os.confstr, (_CS_DARWIN_USER_CACHE_DIR, _CS_DARWIN_USER_TEMP_DIR))
    rules = [_rule("subpath", path) for path in ("/dev", *writable, cache) if path]
    if temporary:
        rules.append(_rule("prefix", Path(temporary, "xcrun_db")))
    profile = (
        "(version 1)(allow default)(deny network*)(deny file-write*)"
        f"(allow file-write* {' '.join(rules)})"
    )
    message = ctypes.c_char_p()
    if ctypes.CDLL(None).sandbox_init(profile.encode(), ctypes.c_uint64(0), ctypes.byref(message)):
        raise OSError((message.value or b"sandbox_init failed").decode())


def _rule(kind: str, path: Path | str) -> str:
    """The sandbox sees real paths, and /var and /tmp are links into /private."""
    return f"({kind} {json.dumps(str(Path(path).resolve()), ensure_ascii=False)})"
