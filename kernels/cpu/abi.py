"""The memory layouts on which JAX programs, XLA and the compiled kernels agree.

The structures are those of `include/xla/ffi/api/c_api.h` in jaxlib, up to the last field that the handler uses.
"""

import ctypes
from collections.abc import Mapping
from enum import IntEnum, auto
from typing import Any

API_VERSION = (0, 4)
"""The version of XLA's foreign function interface (FFI) that the handler reports. XLA rejects an incompatible one."""
METADATA_EXTENSION = 1

LANE_COUNT = 16
"""Floats in a vector. LLVM maps it to the machine's registers: four on Arm, two with AVX2, and one with AVX-512."""
TILE_PAIRS = 128
TILE_STRIDE = TILE_PAIRS + LANE_COUNT
"""Floats in a row of a tile. A vector may overrun the last pair, and rows must not share their cache sets."""
JOB_FLOATS = 256
"""The start of the scratch buffer, where the threads of one call share their state."""


class KernelId(IntEnum):
    PAIR_PROLOGUE = auto()
    PAIR_PROLOGUE_BACKWARD = auto()
    PAIR_EPILOGUE = auto()
    PAIR_EPILOGUE_BACKWARD = auto()
    PAIR_PRODUCT = auto()


class HeaderField(IntEnum):
    """A call's first argument is a vector of int32 with these fields, followed by the kernel's sizes."""

    KERNEL_ID = 0
    TASK_COUNT = 1
    THREAD_COUNT = 2
    SCRATCH_FLOATS = 3
    SIZES = 4


_POINTER = ctypes.c_void_p
_SIZE_FIELD = {"struct_size": ctypes.c_size_t}
_COMMON_FIELDS = _SIZE_FIELD | {"extension_start": _POINTER}


def _define_struct(name: str, first_fields: Mapping[str, type] = _COMMON_FIELDS, /, **fields: type) -> Any:
    return type(f"XLA_FFI_{name}", (ctypes.Structure,), {"_fields_": [*first_fields.items(), *fields.items()]})


_API_FUNCTIONS = (
    *("Error_Create", "Error_GetDetails", "Error_Destroy", "Handler_Register", "Stream_Get", "Type_Register"),
    *("InvokeContext_Get", "State_Set", "State_Get", "DeviceMemory_Allocate", "DeviceMemory_Free"),
    *("ThreadPool_Schedule", "ThreadPool_NumThreads", "Future_Create", "Future_SetAvailable"),
)

Extension = _define_struct("InternalExtension", _SIZE_FIELD, type=ctypes.c_int, next=_POINTER)
ApiVersion = _define_struct("Api_Version", major_version=ctypes.c_int, minor_version=ctypes.c_int)
Metadata = _define_struct("Metadata", _SIZE_FIELD, api_version=ApiVersion)
MetadataExtension = _define_struct("Metadata_Extension", {}, extension_base=Extension, metadata=_POINTER)
Buffer = _define_struct("Buffer", dtype=ctypes.c_int, data=_POINTER)
Args = _define_struct("Args", size=ctypes.c_int64, types=_POINTER, args=_POINTER)
Rets = _define_struct("Rets", size=ctypes.c_int64, types=_POINTER, rets=_POINTER)
Attrs = _define_struct("Attrs", size=ctypes.c_int64, types=_POINTER, names=_POINTER, attrs=_POINTER)
CallFrame = _define_struct(
    "CallFrame", api=_POINTER, ctx=_POINTER, stage=ctypes.c_int, args=Args, rets=Rets, attrs=Attrs, future=_POINTER
)
Api = _define_struct(
    "Api", api_version=ApiVersion, internal_api=_POINTER, **{f"XLA_FFI_{name}": _POINTER for name in _API_FUNCTIONS}
)
# The handler builds these as consecutive words. A test checks that against the header, as it does the offsets above.
ScheduleArgs = _define_struct("ThreadPool_Schedule_Args", ctx=_POINTER, task=_POINTER, data=_POINTER)
CreateFutureArgs = _define_struct("Future_Create_Args", future=_POINTER)
CompleteFutureArgs = _define_struct("Future_SetAvailable_Args", future=_POINTER)
DestroyErrorArgs = _define_struct("Error_Destroy_Args", error=_POINTER)
