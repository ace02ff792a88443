"""For tests of sharded workers. Each size rounds differently, so transformers is the judge."""

import psutil

from tests.support.cluster import until
from tests.support.models import assert_matches_reference
from tests.support.traffic import new_request

PATIENT = "--failure-timeout=30"
"""There are more ranks than cores here, so only a test of silence may be ended by it."""


def greedy(prompt_tokens, max_tokens, **options):
    return new_request(prompt_tokens, max_tokens, temperature=0, frequency_penalty=0, **options)


def assert_right(reference, request, answer):
    assert len(answer) == request.options["max_tokens"]
    tokens, logprobs = [token for token, _ in answer], [each.logprob for _, each in answer]
    assert_matches_reference(reference, request.prompt, tokens, logprobs)


def ranks_of(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def assert_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    until(lambda: all(map(is_gone, processes)), timeout_s=20)
