"""Spells tools, calls and results out in plain messages, for a template that cannot."""

import itertools
import json
from collections.abc import Sequence

from kvferry_frontend.request import Chat, Message
from kvferry_frontend.text.tool_format import ToolFormat


def spell_out_tools(chat: Chat, tool_format: ToolFormat) -> Sequence[Message]:
    messages: list[Message] = []
    for are_results, group in itertools.groupby(chat.messages, lambda each: each.role == "tool"):
        if are_results:  # As one turn, since some templates insist that roles alternate.
            results = [f"<tool_response>\n{each.content}\n</tool_response>" for each in group]
            messages.append(Message("user", "\n".join(results)))
        else:
            messages += [_with_calls_as_text(each, tool_format) for each in group]
    if chat.tools:
        # Not as a system message of its own, which some templates refuse.
        lines = [
            "You can call these functions:",
            *(json.dumps(tool.to_json()["function"], ensure_ascii=False) for tool in chat.tools),
            "To call one, answer in this form:",
            tool_format.write("FUNCTION", '{"PARAMETER": VALUE}'),
            "",
            messages[0].content,
        ]
        messages[0] = messages[0]._replace(content="\n".join(lines))
    return messages


def _with_calls_as_text(message: Message, tool_format: ToolFormat) -> Message:
    calls = [tool_format.write(call.name, call.arguments or "{}") for call in message.tool_calls]
    content = "\n".join(filter(None, [message.content, *calls]))
    return message._replace(content=content, tool_calls=())
