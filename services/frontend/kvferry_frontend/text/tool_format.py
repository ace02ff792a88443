"""How a family of models writes a call of a tool."""

import json
from typing import NamedTuple

from kvferry_frontend.settings import ToolCallParser


class ToolFormat(NamedTuple):
    """A call is a JSON object with the tool's name and its arguments."""

    arguments_key: str
    opening: str = ""
    """Without one, a call stands in place of the answer."""
    closing: str = ""
    announcement: str = ""
    """A special token that may come before a call."""
    parallel: bool = False
    """Whether a grammar lets one call follow another. Llama's templates take only one."""

    def write(self, name: str, arguments: str) -> str:
        call = f'{{"name": {json.dumps(name)}, "{self.arguments_key}": {arguments}}}'
        return f"{self.opening}\n{call}\n{self.closing}" if self.opening else call


HERMES = ToolFormat("arguments", "<tool_call>", "</tool_call>", parallel=True)
LLAMA3 = ToolFormat("parameters", announcement="<|python_tag|>")

TOOL_FORMATS = {ToolCallParser.HERMES: HERMES, ToolCallParser.LLAMA3_JSON: LLAMA3}


def format_of_template(source: str) -> ToolFormat | None:
    # Qwen3-Coder and GLM have Hermes's tags, with XML between them.
    if HERMES.opening in source and "<function=" not in source and "<arg_key>" not in source:
        return HERMES
    if "ipython" in source and '"parameters"' in source:
        return LLAMA3
    return None
