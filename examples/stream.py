"""Streams an answer over gRPC. Start `kvferry serve MODEL` first."""

import os

import kvferry

address = os.environ.get("KVFERRY_ADDRESS", kvferry.DEFAULT_ADDRESS)
question = [{"role": "user", "content": "What is the capital of France?"}]

with kvferry.Client(address, api_key=os.environ.get("KVFERRY_API_KEY")) as client:
    for chunk in client.stream(question, max_tokens=32, temperature=0):
        print(chunk.text, end="", flush=True)
        if chunk.usage:
            print(f"\n{chunk.usage.completion_tokens} tokens")
