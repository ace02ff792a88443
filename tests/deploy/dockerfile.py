"""Reads as much of the Dockerfile language as ours use."""

import json
import re
import shlex
from string import Template

from tests.support.cluster import ROOT

BASE_PATH = "/usr/local/bin:/usr/bin:/bin"


def stages(name="Dockerfile"):
    """For each stage, its instructions as (keyword, the rest)."""
    text = re.sub(r"^\s*#.*\n", "", (ROOT / name).read_text(), flags=re.MULTILINE)
    found = []
    for line in filter(None, text.replace("\\\n", "").splitlines()):
        keyword, _, rest = line.partition(" ")
        if keyword == "FROM":
            found.append([])
        elif found:
            found[-1].append((keyword, rest))
    return found


def assignments(text, env):
    pairs = (word.split("=", 1) for word in shlex.split(text))
    return {name: Template(value).substitute(env) for name, value in pairs}


class Image:
    """What the last stage says about running a container."""

    def __init__(self):
        instructions = stages()[-1]
        self.env = {"PATH": BASE_PATH}
        for keyword, rest in instructions:
            if keyword == "ENV":
                self.env |= assignments(rest, self.env)
        last = dict(instructions)
        self.user = last["USER"]
        self.entrypoint, self.command = json.loads(last["ENTRYPOINT"]), json.loads(last["CMD"])
        self.health_check = json.loads(last["HEALTHCHECK"].partition(" CMD ")[2])
