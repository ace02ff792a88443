"""The CPU image's build stage, in a root that has Python but nothing of this checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.containers import sandbox
from tests.deploy.dockerfile import BASE_PATH, Image, assignments, stages
from tests.deploy.programs import run
from tests.support.cluster import ROOT

pytestmark = [pytest.mark.extended, pytest.mark.timeout(900)]

PACKAGES = "kvferry_cli.main", "kvferry_cli.launch.worker", "kvferry_cli.launch.coordinator"


def build_context():
    """The checkout's files, less those that .dockerignore names."""
    ignored = (ROOT / ".dockerignore").read_text().split()
    listed = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    paths = [Path(line) for line in listed.splitlines() if (ROOT / line).exists()]
    return [path for path in paths if not any(map(Path(path.parts[0]).match, ignored))]


def pip_settings():
    """This machine's way to its package index, as variables, and the files that they name."""
    env = {name: text for name, text in os.environ.items() if name.lower().endswith("_proxy")}
    for line in run(sys.executable, "-m", "pip", "config", "list").splitlines():
        key, _, value = line.partition("=")
        env[f"PIP_{key.rpartition('.')[2].upper().replace('-', '_')}"] = value.strip("'")
    words = " ".join(env.values()).split()
    paths = [word for word in words if word.startswith("/")]
    # The pages of an index on disk link to files beside it.
    paths += [Path(word[len("file://") :]).parent for word in words if word.startswith("file://")]
    return env, {path: path for path in paths}


def run_build_stage(folder, arguments, **variables):
    """Returns the folder that the next stage copies."""
    env, files = pip_settings()
    env |= {"PATH": f"{sys.base_prefix}/bin:{BASE_PATH}", **variables}
    volumes = {target: folder / Path(target).name for target in ("/opt/kvferry", "/src", "/tmp")}
    for source in volumes.values():
        source.mkdir()
    for keyword, rest in stages()[0]:
        if keyword == "ENV":
            env |= assignments(rest, env)
        elif keyword == "ARG":
            env |= assignments(rest, env) | arguments
        elif keyword == "COPY":
            sources = rest.split()[:-1]
            for path in build_context() if sources == ["."] else sources:
                (volumes["/src"] / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / path, volumes["/src"] / path)
        elif keyword == "RUN":
            command = [*sandbox(volumes, files), "--proc", "/proc", "--chdir", "/src"]
            subprocess.run([*command, "sh", "-c", rest], env=env, check=True)
        else:
            assert (keyword, rest) == ("WORKDIR", "/src")
    return volumes["/opt/kvferry"]


def test_install_steps_give_a_working_command(tmp_path):
    # Where pip has been given other sources, PyTorch's own index may be out of reach.
    settings, arguments = pip_settings()[0], {}
    if {"PIP_INDEX_URL", "PIP_FIND_LINKS"} & settings.keys():
        arguments["TORCH_INDEX"] = settings.get("PIP_INDEX_URL", "https://pypi.org/simple")
    installed = run_build_stage(tmp_path, arguments, PIP_COMPILE="0")

    def in_image(*command):
        root = sandbox({}, {"/opt/kvferry": installed})
        return run(*root, "--proc", "/proc", *command, env=Image().env)

    try:
        in_image("pip", "check")
        assert not list(installed.glob("lib/*/site-packages/nvidia*"))
        in_image("python", "-c", f"import {', '.join(PACKAGES)}")
        assert "--cluster-secret-file" in in_image(
            "env", "COLUMNS=200", "kvferry", "decode", "--help"
        )
    finally:
        shutil.rmtree(installed)  # Over a gigabyte, which pytest would keep.
