"""A deployed fleet as its users see it. Over HTTP, since gRPC's threads would outlive a network."""

import contextlib
import functools
import itertools
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.support.cluster import ROOT, until
from tests.support.models import TINY_VOCAB

_seeds = itertools.count()


def eventually(condition, timeout_s=60):
    """Like `until`, for a condition that is costly or asks a server that may not be up yet."""

    def attempt():
        try:
            return condition() or time.sleep(0.3)
        except httpx.TransportError:
            return time.sleep(0.3)

    return until(attempt, timeout_s)


class Fleet:
    def __init__(self, url, model, **options):
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False, **options)
        self._model = model

    def workers(self, role):
        everyone = self.http.get("/status").raise_for_status().json()["workers"]
        return [each for each in everyone if (each["role"], each["state"]) == (role, "ready")]

    def wait_for(self, **counts):
        eventually(lambda: all(len(self.workers(role)) == n for role, n in counts.items()), 240)

    def total(self, role, field):
        return sum(each[field] for each in self.workers(role))

    def metric(self, name):
        lines = self.http.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

    def request(self, prompt_tokens=200, max_tokens=8):
        seed = next(_seeds)
        prompt = random.Random(seed).choices(range(TINY_VOCAB), k=prompt_tokens)
        settings = {"seed": seed, "ignore_eos": True, "return_token_ids": True}
        return {"model": self._model, "prompt": prompt, "max_tokens": max_tokens, **settings}

    def answer(self, request):
        response = self.http.post("/v1/completions", json=request).raise_for_status()
        return response.json()["choices"][0]["token_ids"]

    def assert_kv_moves(self):
        """To each decoder and from each prefill worker, with nothing recomputed."""

        def all_took_part():
            assert len(self.answer(self.request())) == 8
            senders = [each["kv_bytes_sent"] for each in self.workers("prefill")]
            return all(senders + [each["kv_bytes_received"] for each in self.workers("decode")])

        eventually(all_took_part)
        assert self.total("decode", "prefill_tokens") == self.total("decode", "failed_fetches") == 0

    def assert_streams_survive(self, disturb):
        """Gives each decoder a long stream, and calls `disturb` once all are under way."""
        requests = [self.request(max_tokens=2000) for _ in self.workers("decode")]
        streams = [[] for _ in requests]
        with ThreadPoolExecutor(len(requests)) as pool:
            readers = list(map(pool.submit, itertools.repeat(self._read), requests, streams))
            until(lambda: all(len(each) > 1 for each in streams) or any(r.done() for r in readers))
            disturb()
            for reader in readers:
                reader.result()
        assert streams == list(map(self.answer, requests))

    def _read(self, request, tokens):
        with self.http.stream("POST", "/v1/completions", json={**request, "stream": True}) as reply:
            for line in reply.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    tokens += json.loads(line.removeprefix("data: "))["choices"][0]["token_ids"]


class Prometheus:
    def __init__(self, address):
        self._http = httpx.Client(base_url=f"http://{address}:9090/api/v1", trust_env=False)

    def values(self, query):
        """A quantile of nothing is NaN, which counts as no value."""
        reply = self._http.get("/query", params={"query": query})
        if reply.status_code == 503:  # It is starting.
            return []
        results = reply.raise_for_status().json()["data"]["result"]
        return [float(each["value"][1]) for each in results if each["value"][1] != "NaN"]

    def assert_data(self, *queries):
        assert queries
        for query in queries:
            with contextlib.suppress(AssertionError):  # The next line names the query.
                eventually(functools.partial(self.values, query), timeout_s=40)
            assert self.values(query), query

    def rules(self):
        groups = self._http.get("/rules").json()["data"]["groups"]
        return {rule["name"]: rule for group in groups for rule in group["rules"]}


def dashboard_queries(job):
    dashboard = json.loads((ROOT / "deploy/chart/files/dashboard.json").read_text())
    queries = [each["expr"] for panel in dashboard["panels"] for each in panel.get("targets", ())]
    return [each.replace("$job", job).replace("$__rate_interval", "5m") for each in queries]
