"""Asks for a typed answer with the openai package. Start `kvferry serve MODEL` first."""

import os
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel, Field


class Capital(BaseModel):
    city: str = Field(max_length=30)
    continent: Literal["Africa", "America", "Asia", "Europe", "Oceania"]


client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("KVFERRY_API_KEY", "none"),
)
completion = client.chat.completions.parse(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "Which city is the capital of France? Answer in JSON."}],
    response_format=Capital,
    temperature=0,
)
print(completion.choices[0].message.parsed)
