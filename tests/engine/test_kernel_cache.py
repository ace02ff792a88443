"""Compiled kernels are kept until their source changes, and compile even if they cannot be."""

import errno
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import filelock
import numba
import pytest

from kvferry_engine.simd import compiler
from kvferry_engine.simd.compiler import compile_entry_point, source_digest
from tests.support.damage import DAMAGE

PROGRAM = """
from kvferry_engine.simd.compiler import compile_entry_point

def doubled(number):
    return 2 * number

def halved(number):
    return number // 2

print(*(compile_entry_point(each, 1)(8) for each in (doubled, halved)))
"""
WITH_A_CONSTANT = """
import os, kvferry_engine
kvferry_engine.__path__.append(os.path.dirname(__file__))
from kvferry_engine.constants import FACTOR
from kvferry_engine.simd.compiler import compile_entry_point

def scaled(number):
    return FACTOR * number

print(compile_entry_point(scaled, 1)(8))
"""
LIST_MODULES = """
import importlib, sys
importlib.import_module(sys.argv[1])
print(*(m.__file__ for name, m in sys.modules.items() if "kvferry_engine" in name), sep="\\n")
"""


def compile_two_kernels(folder, cache):
    (folder / "program.py").write_text(PROGRAM)
    (folder / "tmp").mkdir()
    env = {**os.environ, "XDG_CACHE_HOME": str(cache), "TMPDIR": str(folder / "tmp")}
    command = [sys.executable, folder / "program.py"]
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    assert result.stdout == "16 4\n"
    return result.stderr.splitlines()


def test_kernels_are_kept_in_the_cache(tmp_path):
    assert compile_two_kernels(tmp_path, tmp_path / "cache") == []
    assert len(list((tmp_path / "cache").rglob("*.nbi"))) == 2


def test_a_copy_installed_elsewhere_compiles_nothing(tmp_path):
    def written_by(install):
        install.mkdir()
        compile_two_kernels(install, tmp_path / "cache")
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nbc")}

    assert written_by(tmp_path / "first") == written_by(tmp_path / "second") != {}


def doubled(number):
    return 2 * number


def halved(number):
    return number // 2


@pytest.fixture
def start(tmp_path, monkeypatch, caplog):
    """Loads two kernels as a new worker would, and says how many it compiled and what it logged."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(numba.config, "CACHE_DIR", numba.config.CACHE_DIR)
    monkeypatch.setattr(compiler, "source_digest", lambda _: "digest")
    compiler._warn_once.cache_clear()

    def start():
        caplog.clear()
        kernels = [compile_entry_point(each, 1) for each in (doubled, halved)]
        assert [each(8) for each in kernels] == [16, 4]
        warnings = [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]
        return sum(not each.stats.cache_hits for each in kernels), warnings

    return start


@pytest.mark.parametrize(("function", "given", "expected"), [(doubled, 0.25, 0.5), (halved, 8, 4)])
def test_a_variant_waits_for_no_other_ones_lock(start, tmp_path, function, given, expected):
    compile_entry_point(doubled, 1)
    [lock] = tmp_path.rglob("*.lock")
    with filelock.FileLock(lock):
        assert compile_entry_point(function, given)(given) == expected


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("files", ["*.nbc", "*.nbi", "*.json"])
def test_a_damaged_file_is_rebuilt_with_one_line(start, tmp_path, files, damage):
    start()
    [code] = tmp_path.rglob("*doubled*.nbc")
    [path] = code.parents[1].rglob(files)
    DAMAGE[damage](path)
    compiled, [warning] = start()
    assert compiled == 1
    assert "is damaged" in warning
    assert start() == (0, [])


def test_another_kernels_code_is_not_run(start, tmp_path):
    start()
    [ours], [other] = tmp_path.rglob("*doubled*.nbc"), tmp_path.rglob("*halved*.nbc")
    ours.write_bytes(other.read_bytes())
    assert start()[0] == 1


def test_what_a_crash_left_before_its_checksums_is_not_trusted(start, tmp_path):
    start()
    checksums = next(tmp_path.rglob("*.json"))
    checksums.unlink()
    DAMAGE["truncated"](next(checksums.parent.rglob("*.nbc")))
    assert start()[0] == 1


def test_a_full_disk_costs_one_line_and_heals_later(start, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(numba.core.caching.IndexDataCacheFile, "_save_data", full)
        assert sum("No space" in each for each in start()[1]) == 1
    start()
    assert start() == (0, [])


@pytest.mark.extended
def test_workers_that_start_together_heal_the_cache_once(tmp_path):
    compile_two_kernels(tmp_path, tmp_path / "cache")
    DAMAGE["truncated"](next(tmp_path.rglob("*.nbc")))
    env = {**os.environ, "XDG_CACHE_HOME": str(tmp_path / "cache")}
    command = [sys.executable, tmp_path / "program.py"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    workers = [subprocess.Popen(command, env=env, text=True, **pipes) for _ in range(2)]
    answers, logs = zip(*(each.communicate() for each in workers), strict=True)
    assert answers == ("16 4\n",) * 2
    assert len("".join(logs).splitlines()) == 1


def test_an_unwritable_cache_is_named_once_and_nothing_is_left_elsewhere(tmp_path):
    (tmp_path / "file").touch()
    (warning,) = compile_two_kernels(tmp_path, tmp_path / "file" / "cache")
    assert "XDG_CACHE_HOME" in warning
    assert not [*(tmp_path / "tmp").iterdir(), *tmp_path.rglob("*.nbi")]


def test_an_edit_to_a_constant_in_another_module_is_compiled_anew(tmp_path):
    (tmp_path / "constants.py").write_text("FACTOR = 2")
    (tmp_path / "program.py").write_text(WITH_A_CONSTANT)
    env = {**os.environ, "XDG_CACHE_HOME": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, tmp_path / "program.py"]
    assert subprocess.check_output(command, env=env, text=True) == "16\n"
    (tmp_path / "constants.py").write_text("FACTOR = 3")
    assert subprocess.check_output(command, env=env, text=True) == "24\n"


@pytest.mark.parametrize(
    ("entry_point", "one_of_them"),
    [("runners.cpu.kernels.forward", "kv_layout.py"), ("sampling.kernels", "vectors.py")],
)
def test_the_key_covers_every_module_that_the_kernels_load(monkeypatch, entry_point, one_of_them):
    name = import_module(f"kvferry_engine.{entry_point}").__name__
    listing = subprocess.check_output([sys.executable, "-c", LIST_MODULES, name], text=True)
    paths = [Path(line) for line in listing.splitlines() if not line.endswith("__init__.py")]
    assert one_of_them in [path.name for path in paths]

    def digest_after_editing(edited):
        monkeypatch.setattr(Path, "read_text", lambda at, *_: read(at) + "#" * (at == edited))
        return source_digest.__wrapped__(name)

    read, unedited = Path.read_text, source_digest(name)
    assert [path for path in paths if digest_after_editing(path) == unedited] == []
