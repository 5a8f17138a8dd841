"""Compile numeric kernels with numba, with a disk cache that cannot go stale.

numba checks only a kernel's own file for changes, so the cache directory is named by a digest of
that file and of every project file that it imports, directly or transitively.
"""

import hashlib
import os
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
import platformdirs
from numba.core.caching import UserProvidedCacheLocator
from numba.extending import register_jitable

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_IMPORT_PATTERN = re.compile(r"^(?:lazy )?from probetrack\.([\w.]+) import", re.MULTILINE)
# Reassociation lets sums vectorise. NaN and infinity keep their meaning, unlike with fastmath=True.
_FASTMATH_FLAGS = {"reassoc", "contract", "arcp", "nsz"}
_COMPILER_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


class PathIndependentCacheLocator(UserProvidedCacheLocator):  # type: ignore[misc]
    """Omits the source path from the cache path, so that installations share compiled code."""

    @classmethod
    def get_suitable_cache_subpath(cls, py_file: str) -> str:
        return ""


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` with strict floating point."""
    return _compile_kernel(function)


def vector_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` so that its loops over cells may use SIMD."""
    return _compile_kernel(function, fastmath=_FASTMATH_FLAGS)


def repeatable_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a vector kernel that is inlined, and so is bit-identical in every process.

    Without inlining, each caller links a separately optimised copy with different rounding, and
    the copy that the process compiled or loaded first is the one that runs.
    """
    return _compile_kernel(function, fastmath=_FASTMATH_FLAGS, forceinline=True)


def lean_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a vector kernel with no reference counting. It must not allocate arrays."""
    return _compile_kernel(function, fastmath=_FASTMATH_FLAGS, _nrt=False)


def routine[Function: Callable[..., Any]](function: Function) -> Function:
    """Make `function` callable from a `lean_kernel`. A call from Python runs it uncompiled."""
    return cast(
        Function,
        register_jitable(**_COMPILER_OPTIONS, fastmath=_FASTMATH_FLAGS, _nrt=False)(function),
    )


def _compile_kernel[Function: Callable[..., Any]](
    function: Function, **options: object
) -> Function:
    directory = _get_cache_directory(function.__module__.removeprefix("probetrack."))
    numba.config.CACHE_DIR = directory
    numba.config.CACHE_LOCATOR_CLASSES = f"{__name__}.PathIndependentCacheLocator"
    compiler = numba.njit(cache=bool(directory), nogil=True, **_COMPILER_OPTIONS, **options)
    return cast(Function, compiler(function))


@cache
def _get_cache_directory(module: str) -> str:
    """Return a writable directory for the module's kernels, or "" where there is none."""
    sources: dict[str, str] = {}
    pending_modules = [module]
    while pending_modules:
        name = pending_modules.pop()
        path = _PACKAGE_DIRECTORY.joinpath(*name.split(".")).with_suffix(".py")
        if name not in sources and path.is_file():
            sources[name] = path.read_text(encoding="utf-8")
            pending_modules += _IMPORT_PATTERN.findall(sources[name])
    digest = hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:16]
    directory = platformdirs.user_cache_path("probetrack") / "kernels" / digest
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError:
        return ""
    return str(directory) if os.access(directory, os.W_OK) else ""
