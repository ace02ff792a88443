"""Notes what happens to one open sequence. Nothing here runs for each token."""

import time

from opentelemetry import trace

from kvferry.v1 import sequence_pb2
from kvferry_coordinator.member import Member
from kvferry_coordinator.token_log import TokenLog
from kvferry_coordinator.ui.history import INTERVAL_S, History, Purpose, Transfer
from kvferry_coordinator.ui.timeline import Stage, Timeline


class Recording:
    def __init__(self, request_id: str, log: TokenLog, history: History) -> None:
        trace_id = trace.get_current_span().get_span_context().trace_id
        self._timeline = Timeline(request_id, f"{trace_id:032x}", len(log.tokens))
        self._log = log
        self._history = history
        self._counted = len(log.tokens)
        self._grew_at = self._timeline.started

    def enter(self, stage: Stage, worker: Member | None = None) -> None:
        self._timeline.enter(stage, worker.address if worker else "")

    def note_failure(self) -> None:
        """Of the worker that the sequence was waiting for."""
        self._timeline.enter(Stage.FAILOVER, self._timeline.phases[-1].worker)

    def note_token(self) -> None:
        """For the first token from each worker."""
        if self._timeline.first_token_s is None:
            self._timeline.first_token_s = self._timeline.elapsed_s
            self._timeline.cached_tokens = self._log.unread.cached_tokens
            self._history.current.first_token_s.append(self._timeline.first_token_s)
            self._count_new_tokens()
            self._grew_at = time.monotonic()

    def note_fetch(
        self, purpose: Purpose, source: Member, reader: Member, ended: sequence_pb2.FetchEnded
    ) -> None:
        failed = ended.outcome != sequence_pb2.FETCH_OUTCOME_FETCHED
        transfer = Transfer(source.address, reader.address, purpose, failed)
        self._history.current.transfers[transfer] += 1

    def sample(self, now: float) -> None:
        """Notes the mean gap since the last sample. A stream that stands still counts its wait."""
        if self._timeline.first_token_s is None:
            return
        waited_s = now - self._grew_at
        if tokens := self._count_new_tokens():
            self._history.current.token_gap_s.append(waited_s / tokens)
            self._grew_at = now
        elif waited_s >= INTERVAL_S:
            self._history.current.token_gap_s.append(waited_s)

    def up_to_date(self) -> Timeline:
        self._timeline.output_tokens = len(self._log.tokens) - self._timeline.prompt_tokens
        return self._timeline

    def _count_new_tokens(self) -> int:
        tokens = len(self._log.tokens) - self._counted
        self._counted += tokens
        self._history.current.tokens += tokens
        return tokens
