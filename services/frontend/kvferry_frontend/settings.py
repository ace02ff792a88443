"""How an operator wants chats to be written and read."""

from dataclasses import dataclass
from enum import StrEnum


class ToolCallParser(StrEnum):
    HERMES = "hermes"
    LLAMA3_JSON = "llama3_json"


class ReasoningParser(StrEnum):
    """vLLM's names. They mean the same here, where the prompt shows if thinking has begun."""

    DEEPSEEK_R1 = "deepseek_r1"
    QWEN3 = "qwen3"


@dataclass(frozen=True, slots=True)
class ChatSettings:
    template: str | None = None
    """A file, or the template itself, in place of the model's."""
    tool_call_parser: ToolCallParser | None = None
    """None goes by the template."""
    reasoning_parser: ReasoningParser | None = None
