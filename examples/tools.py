"""Lets the model call a function, and answer from its result. Start `kvferry serve MODEL` first."""

import json
import os

from openai import OpenAI

DEPARTURES = {"Calais": "14:20", "Dublin": "18:45"}
NEXT_FERRY = {
    "name": "next_ferry",
    "description": "When the next ferry to a port leaves.",
    "parameters": {
        "type": "object",
        "properties": {"port": {"enum": list(DEPARTURES)}},
        "required": ["port"],
        "additionalProperties": False,
    },
    "strict": True,
}

client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("KVFERRY_API_KEY", "none"),
)
messages = [{"role": "user", "content": "When does the next ferry to Calais leave?"}]


def reply(tool_choice):
    completion = client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=messages,
        tools=[{"type": "function", "function": NEXT_FERRY}],
        tool_choice=tool_choice,
        parallel_tool_calls=False,
        max_tokens=48,
        temperature=0,
    )
    return completion.choices[0].message


# A model that was trained on tools can be left to decide, with "auto".
message = reply("required")
messages.append(message)
for call in message.tool_calls:
    port = json.loads(call.function.arguments)["port"]
    print(f"{call.function.name}({port!r}) = {DEPARTURES[port]}")
    result = f"The next ferry to {port} leaves at {DEPARTURES[port]}."
    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
print(reply("none").content)
