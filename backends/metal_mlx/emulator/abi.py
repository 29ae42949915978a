"""The structures of native/runtime/launch.h."""

import ctypes
import enum
from ctypes import c_int32, c_int64, c_uint32, c_uint64, c_void_p


class Role(enum.IntEnum):
    INPUT = 0
    OUTPUT = 1
    THREADGROUP = 2


class Buffer(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("size", c_uint64),
        ("origin", c_uint64),
        ("role", c_uint32),
        ("initialised", c_uint32),
        ("float_size", c_uint32),
        ("bytes_loaded", c_uint64),
        ("bytes_stored", c_uint64),
        ("loads", c_uint64),
    )


class Fault(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_char_p),
        ("site", c_uint32),
        ("other_site", c_uint32),
        ("buffer", c_int32),
        ("thread", c_int32),
        ("other_thread", c_int32),
        ("group", c_uint32 * 3),
        ("offset", c_int64),
        ("size", c_uint64),
        ("limit", c_uint64),
    )


class Launch(ctypes.Structure):
    _fields_ = (
        ("entry", c_void_p),
        ("buffers", ctypes.POINTER(Buffer)),
        ("buffer_count", c_uint32),
        ("grid", c_uint32 * 3),
        ("group", c_uint32 * 3),
        ("fuel", c_int64),
        ("matrix_multiplies", c_uint64),
        ("matrix_loads", c_uint64),
        ("simd_collectives", c_uint64),
        ("barriers", c_uint64),
        ("simdgroup_barriers", c_uint64),
        ("fault", Fault),
    )
