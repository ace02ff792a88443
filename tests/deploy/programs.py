"""The outside programs that these tests run. .ci/run installs them."""

import os
import shutil
import subprocess

import pytest


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require(program):
    return shutil.which(program) or unavailable(f"this needs {program}")


class CommandError(Exception):
    pass


def run(program, *arguments, stdin=None, env=None, cwd=None):
    """Returns what it printed."""
    command = [require(program), *map(str, arguments)]
    done = subprocess.run(
        command, input=stdin, env=env, cwd=cwd, capture_output=True, text=True, timeout=280
    )
    if done.returncode:
        raise CommandError(f"{command} failed:\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
    return done.stdout
