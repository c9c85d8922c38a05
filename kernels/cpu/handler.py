"""The function that XLA calls through its FFI. It runs a kernel's tasks on XLA's thread pool, without the GIL.

Threads claim tasks in any order. Each task writes only outputs of its own, so results do not depend on the threads.
The last thread to finish completes the call's future, so none waits for another.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from shardgraph.kernels.cpu import abi
from shardgraph.kernels.cpu.abi import HeaderField
from shardgraph.kernels.cpu.simd import FLOAT_POINTER, INT64_IR, Pointer, cast_pointer, define_builtin, jit


def _locate_word(*fields: Any) -> int:
    """Returns the index of a nested field among a structure's 8-byte words."""
    return sum(field.offset for field in fields) // 8


_FRAME_EXTENSION = _locate_word(abi.CallFrame.extension_start)
_FRAME_API = _locate_word(abi.CallFrame.api)
_FRAME_CONTEXT = _locate_word(abi.CallFrame.ctx)
_FRAME_ARGUMENT_COUNT = _locate_word(abi.CallFrame.args, abi.Args.size)
_FRAME_ARGUMENTS = _locate_word(abi.CallFrame.args, abi.Args.args)
_FRAME_RESULT_COUNT = _locate_word(abi.CallFrame.rets, abi.Rets.size)
_FRAME_RESULTS = _locate_word(abi.CallFrame.rets, abi.Rets.rets)
_FRAME_FUTURE = _locate_word(abi.CallFrame.future)
_BUFFER_DATA = _locate_word(abi.Buffer.data)
_EXTENSION_TYPE = _locate_word(abi.Extension.type)
_EXTENSION_METADATA = _locate_word(abi.MetadataExtension.metadata)
_METADATA_VERSION = _locate_word(abi.Metadata.api_version, abi.ApiVersion.major_version)
_API_SCHEDULE = _locate_word(abi.Api.XLA_FFI_ThreadPool_Schedule)
_API_CREATE_FUTURE = _locate_word(abi.Api.XLA_FFI_Future_Create)
_API_COMPLETE_FUTURE = _locate_word(abi.Api.XLA_FFI_Future_SetAvailable)
_API_DESTROY_ERROR = _locate_word(abi.Api.XLA_FFI_Error_Destroy)
_MAJOR_VERSION, _MINOR_VERSION = abi.API_VERSION
_KERNEL_ID, _TASK_COUNT, _THREAD_COUNT, _SCRATCH_FLOATS, _SIZES = map(int, HeaderField)

# The words of a job, which outlives the call frame. The addresses of the call's arrays follow them.
_NEXT_TASK, _NEXT_THREAD, _FINISHED_THREADS, _JOB_API, _JOB_FUTURE, _JOB_HEADER = range(6)
_CACHE_LINE_BYTES = 64


def _fetch_and_increment(counter: Pointer) -> int:
    raise NotImplementedError("only in a kernel")


define_builtin(_fetch_and_increment, types.CPointer, result=types.int64)(
    lambda builder, counter: builder.atomic_rmw("add", counter, INT64_IR(1), "acq_rel")
)


@intrinsic
def _call_api(typing_context: Any, function: Any, fields: Any) -> Any:
    """Calls a function of XLA's, whose argument is a structure of 8-byte `fields` after the two common ones.

    Returns its error or 0, and the last field, which may be an output.
    """
    result_type = types.UniTuple(types.int64, 2)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = [INT64_IR(ctypes.sizeof(ctypes.c_int64) * (2 + len(fields))), INT64_IR(0)]
        words += cgutils.unpack_tuple(builder, values[1])
        structure = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, words))
        callee = builder.inttoptr(values[0], ir.FunctionType(INT64_IR, [structure.type]).as_pointer())
        error = builder.call(callee, [structure])
        return context.make_tuple(
            builder, result_type, [error, builder.extract_value(builder.load(structure), len(words) - 1)]
        )

    return result_type(function, fields), emit


def compile_handler(run_task: Callable[..., None]) -> tuple[Any, Any]:
    """Returns the FFI handler, and the function that it schedules on other threads, as Numba C callbacks.

    Args:
        run_task: A Numba function of the kernel's id, its arrays, its sizes, a task's index and a thread's scratch.
    """

    @numba.cfunc("void(int64)", error_model="numpy", _nrt=False)
    def run_thread(job_address: int) -> None:
        job = cast_pointer(job_address, np.int64)
        header = cast_pointer(job[_JOB_HEADER], np.int32)
        thread_count = header[_THREAD_COUNT]
        scratch_offset = abi.JOB_FLOATS + _fetch_and_increment(job + _NEXT_THREAD) * header[_SCRATCH_FLOATS]
        scratch = cast_pointer((job_address + 4 * scratch_offset) & -_CACHE_LINE_BYTES, np.float32)
        arrays = cast_pointer(job + (_JOB_HEADER + 1), FLOAT_POINTER)
        task = _fetch_and_increment(job + _NEXT_TASK)
        while task < header[_TASK_COUNT]:
            run_task(header[_KERNEL_ID], arrays, header + _SIZES, task, scratch)
            task = _fetch_and_increment(job + _NEXT_TASK)
        # Once the last thread is counted, XLA may free the job, so no other thread reads it after its own count.
        if _fetch_and_increment(job + _FINISHED_THREADS) == thread_count - 1 and thread_count > 1:
            _call_api(cast_pointer(job[_JOB_API], np.int64)[_API_COMPLETE_FUTURE], (job[_JOB_FUTURE],))

    @intrinsic
    def get_thread_address(typing_context: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            function_type = ir.FunctionType(ir.VoidType(), [INT64_IR])
            return builder.ptrtoint(
                cgutils.get_or_insert_function(builder.module, function_type, run_thread.native_name), INT64_IR
            )

        return types.int64(), emit

    @numba.cfunc("int64(int64)", error_model="numpy", _nrt=False)
    def handle_call(frame_address: int) -> int:
        frame = cast_pointer(frame_address, np.int64)
        if _answer_metadata_query(frame):
            return 0
        job_address = _create_job(frame)
        job, api = cast_pointer(job_address, np.int64), cast_pointer(frame[_FRAME_API], np.int64)
        thread_count = cast_pointer(job[_JOB_HEADER], np.int32)[_THREAD_COUNT]
        if thread_count > 1:
            error, future = _call_api(api[_API_CREATE_FUTURE], (np.int64(0),))
            if error:
                return error
            job[_JOB_FUTURE] = frame[_FRAME_FUTURE] = future
        for _ in range(thread_count - 1):
            error = _call_api(api[_API_SCHEDULE], (frame[_FRAME_CONTEXT], get_thread_address(), job_address))[0]
            if error:  # The program has no thread pool.
                _call_api(api[_API_DESTROY_ERROR], (error,))
                _call_thread(get_thread_address(), job_address)
        _call_thread(get_thread_address(), job_address)
        return 0

    return handle_call, run_thread


def _call_thread(function: int, job_address: int) -> None:
    raise NotImplementedError("only in a kernel")


define_builtin(_call_thread, types.Integer, types.Integer, result=types.void)(
    lambda builder, function, job: builder.call(
        builder.inttoptr(function, ir.FunctionType(ir.VoidType(), [INT64_IR]).as_pointer()), [job]
    )
)


@jit
def _answer_metadata_query(frame: Pointer) -> bool:
    """XLA asks for the handler's API version when it is registered."""
    extension = cast_pointer(frame[_FRAME_EXTENSION], np.int64)
    if not frame[_FRAME_EXTENSION] or cast_pointer(extension + _EXTENSION_TYPE, np.int32)[0] != abi.METADATA_EXTENSION:
        return False
    version = cast_pointer(cast_pointer(extension[_EXTENSION_METADATA], np.int64) + _METADATA_VERSION, np.int32)
    version[0], version[1] = _MAJOR_VERSION, _MINOR_VERSION
    return True


@jit
def _create_job(frame: Pointer) -> int:
    """Writes a job to the start of the last result, which is the scratch buffer, and returns its address."""
    argument_count, result_count = frame[_FRAME_ARGUMENT_COUNT], frame[_FRAME_RESULT_COUNT]
    arguments, results = cast_pointer(frame[_FRAME_ARGUMENTS], np.int64), cast_pointer(frame[_FRAME_RESULTS], np.int64)
    job_address = cast_pointer(results[result_count - 1], np.int64)[_BUFFER_DATA]
    job = cast_pointer(job_address, np.int64)
    job[_NEXT_TASK] = job[_NEXT_THREAD] = job[_FINISHED_THREADS] = 0
    job[_JOB_API] = frame[_FRAME_API]
    for index in range(argument_count + result_count):
        buffer = arguments[index] if index < argument_count else results[index - argument_count]
        job[_JOB_HEADER + index] = cast_pointer(buffer, np.int64)[_BUFFER_DATA]
    return job_address
