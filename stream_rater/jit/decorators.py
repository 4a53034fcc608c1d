"""Decorators that compile kernels: the numba functions that loop over games and players.

A kernel allocates nothing: its caller passes in every array. This avoids numba's reference
counting, which would cost more than the arithmetic. A kernel does no bounds checking. It may use
functions and constants only from its own top-level package and from `SHARED_KERNEL_PACKAGES`.
"""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numba

from stream_rater.jit.cache import KernelCache, get_cache_directory

# `_nrt` is numba's runtime, which allocates arrays and counts references to them.
JIT_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls, and cache its machine code on disk."""
    # numba reads the cache directory from its global configuration when a cache is created.
    original_cache_directory = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(get_cache_directory(Path(inspect.getfile(function))))
    try:
        dispatcher = numba.njit(**JIT_OPTIONS)(function)
        dispatcher._cache = KernelCache(function)
        return cast(Function, dispatcher)
    finally:
        numba.config.CACHE_DIR = original_cache_directory


def inline_function[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that kernels call, to be inlined into them."""
    return cast(Function, numba.njit(forceinline=True, **JIT_OPTIONS)(function))


def shared_function[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a large function that kernels call, which is not worth inlining."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **JIT_OPTIONS)(function))


def inline_before_typing[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that is inlined into its caller before numba's type inference.

    Only such a function may return an array slice. One with large argument types also compiles
    faster this way.
    """
    return cast(Function, numba.njit(inline="always", **JIT_OPTIONS)(function))


def bind_signature[Function: Callable[..., Any]](function: Function) -> Function:
    """Bind a kernel to the argument types of its first call.

    Later calls must pass the same types, which is not checked. This skips numba's dispatch, which
    for named tuples costs ten times as much as the call itself.
    """
    entry_point = None

    def call_compiled(*arguments: Any) -> Any:
        nonlocal entry_point
        if entry_point is None:
            entry_point = cast(Any, function).compile(tuple(map(numba.typeof, arguments)))
        return entry_point(*arguments)

    return cast(Function, call_compiled)
