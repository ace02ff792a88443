"""Completes a few prompts with no server to start: `python offline.py [MODEL]`."""

import sys

import kvferry

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
prompts = ["The capital of France is", "One, two, three,", "def fibonacci(n):"]

with kvferry.local(model, prefill=0) as client:
    completion = client.generate(prompts, max_tokens=12, temperature=0)

for prompt, choice in zip(prompts, completion.choices, strict=True):
    print(repr(prompt + choice.text))
