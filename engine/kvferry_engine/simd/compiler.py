"""Compiles kernels for this CPU, once, and keeps the machine code on disk."""

import ast
import functools
import hashlib
import inspect
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import filelock
import numba
from numba.core.caching import UserProvidedCacheLocator
from numba.core.registry import cpu_target

from kvferry_common.files.cache_folder import cache_folder
from kvferry_common.files.checksums import Checksums, remove

logger = logging.getLogger("kvferry.kernels")

Function = TypeVar("Function", bound=Callable[..., Any])

_numba: Any = numba
_TARGET = cpu_target.target_context.codegen().magic_tuple()
_triple, _, _features = _TARGET
FEATURES = frozenset(each[1:] for each in _features.split(",") if each.startswith("+"))
HAS_AVX512 = "avx512f" in FEATURES
IS_X86 = _triple.startswith("x86")
CONVERTS_HALF = not IS_X86 or "f16c" in FEATURES

# Kernels never allocate, so they need no reference counts, which threads would contend for.
_OPTIONS = {"error_model": "numpy", "_nrt": False}


def kernel(function: Function) -> Function:
    """A function that only other kernels call."""
    compile_ = _numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
    return cast(Function, compile_(function))


def inlined(function: Function) -> Function:
    """A kernel that takes or returns vectors, which must stay in registers."""
    compile_ = _numba.njit(
        forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS
    )
    return cast(Function, compile_(function))


def compile_entry_point(function: Function, *example: object) -> Function:
    """The function, compiled for arguments typed like the example, and releasing the GIL."""
    signature = tuple(map(_numba.typeof, example))
    dispatcher = _numba.njit(nogil=True, **_OPTIONS)(function)
    try:
        _compile_through_cache(dispatcher, signature, _folder_for(function, signature))
    except OSError as error:
        _warn_once(error.strerror or str(error))
        if not dispatcher.signatures:  # Or only saving it failed.
            dispatcher = _numba.njit(nogil=True, **_OPTIONS)(function)
            dispatcher.compile(signature)
    dispatcher.disable_compile()
    return cast(Function, dispatcher)


def _folder_for(function: Callable[..., Any], signature: tuple[object, ...]) -> Path:
    """Each variant has its own folder and lock, so that compiling one holds up no other's start."""
    # Numba notices edits only to the entry point's own file.
    build = source_digest(function.__module__), numba.__version__, _TARGET
    variant = function.__qualname__, [*map(str, signature)]
    return cache_folder() / "kernels" / _digest((build, variant))


class _SharedByInstalls(UserProvidedCacheLocator):
    """Numba would keep code apart by where its source lies, so each install would compile anew."""

    @classmethod
    def get_suitable_cache_subpath(cls, py_file: str) -> str:
        return "code"

    def get_source_stamp(self) -> str:
        """The folder's name covers the source. Before 0.68, numba would go by the file's time."""
        return ""


def _compile_through_cache(dispatcher: Any, signature: tuple[object, ...], folder: Path) -> None:
    checksums = Checksums(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Numba's index is not safe for concurrent writers, and workers start together.
    with filelock.FileLock(folder.with_suffix(".lock")):
        # LLVM aborts the process on a damaged object file, or runs it.
        if damaged := checksums.damaged(accept_unlisted=lambda _: False):
            remove(folder)
            logger.warning("compiling kernels again, since %s is damaged", damaged[0])
        elif not any(folder.rglob("*.nbi")):
            _announce_once(folder.parent)
        _numba.config.CACHE_DIR = str(folder)
        _numba.config.CACHE_LOCATOR_CLASSES = f"{__name__}.{_SharedByInstalls.__name__}"
        # Numba would not say why it cannot write there.
        locator: Any = _SharedByInstalls
        locator(dispatcher.py_func, inspect.getfile(dispatcher.py_func)).ensure_cache_path()
        dispatcher.enable_caching()
        dispatcher.compile(signature)
        if dispatcher.stats.cache_misses:
            checksums.record()


@functools.cache
def _announce_once(folder: Path) -> None:
    logger.info("compiling kernels for this CPU; later starts reuse them from %s", folder)


@functools.cache
def _warn_once(reason: str) -> None:
    logger.warning(
        "cannot keep compiled kernels (%s): set XDG_CACHE_HOME to a writable folder", reason
    )


@functools.cache
def source_digest(module: str) -> str:
    """Covers a module and all of ours that it imports, since their constants are compiled in."""
    sources: dict[str, str] = {}
    unread = [module]
    while unread:
        if (name := unread.pop()) not in sources:
            sources[name] = Path(inspect.getfile(sys.modules[name])).read_text("utf-8")
            unread += _imported_by(sources[name])
    return _digest(sorted(sources.items()))


def _digest(key: object) -> str:
    return hashlib.blake2b(repr(key).encode(), digest_size=8).hexdigest()


@functools.cache
def _imported_by(source: str) -> list[str]:
    imports = [each for each in ast.parse(source).body if isinstance(each, ast.ImportFrom)]
    names = [str(each.module) for each in imports]
    names += [f"{each.module}.{alias.name}" for each in imports for alias in each.names]
    return [name for name in names if name.startswith("kvferry_engine.") and name in sys.modules]
