"""Turns requests into plans and sends them to this node's ranks. Each request gets a plan or a reason.

A rank that takes over the polling may dispatch a request again. That is safe, because the plan file fixes the start
step and each rank drops a plan that it has already received.
"""

import dataclasses
import os
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from stepwatch.formatting import describe
from stepwatch.log import ErrorGuard, log, suppress
from stepwatch.profiler.context import RankContext
from stepwatch.profiler.request_scanner import RequestFile
from stepwatch.profiler.trigger_status import StatusWriter, left_to_peers_text, waiting_text
from stepwatch.ranks import name_ranks, parse_ranks
from stepwatch.segment.reader import live_ranks
from stepwatch.tracing import answers, folders, rate_limit, request_files
from stepwatch.tracing.answers import Answer
from stepwatch.tracing.grammar import read_request
from stepwatch.tracing.outcomes import accepted_answer
from stepwatch.tracing.plans import POLL_S, STEPS_TO_PLAN, CapturePlan, agree, read_plan, step_ahead
from stepwatch.tracing.request import Request, RequestError, make_request


class Neighbours(Protocol):
    """The run's other ranks on this node."""

    def polls_triggers(self) -> bool:
        """Return whether this rank polls for all of them. It takes that role if the role is free."""

    def post(self, ranks: frozenset[int], message: CapturePlan) -> set[int]:
        """Send a plan to those of `ranks` that are on this node. Return the ones that are known to be unreachable."""


@dataclass(frozen=True, kw_only=True)
class _Pending:
    request: Request
    id: str
    source: str
    file: Path | None = None  # None for an automatic capture
    finding: str | None = None
    inherited: bool = False


class RequestDispatcher:
    def __init__(
        self, context: RankContext, neighbours: Neighbours, submit: Callable[[CapturePlan], None], status: StatusWriter
    ) -> None:
        self._context = context
        self._settings = context.settings
        self._neighbours = neighbours
        self._submit = submit
        self._status = status
        self._queue: deque[_Pending] = deque()
        self._answered_as_waiting: set[tuple[Path | None, Answer]] = set()

    def add_file(self, file: RequestFile) -> None:
        """Queue the request in a file, or answer why not."""
        if file.path == self._settings.trigger_file:
            self._save_overwritten_trigger()
        if file.inherited and self._was_concluded(file):
            return
        if reason := file.state.untrusted_reason:
            self._ignore_untrusted(file, reason)
            return
        try:
            if file.state.read_error:
                raise RequestError(f"the job cannot read it ({file.state.read_error})")
            request = read_request(file.state.content)
        except RequestError as error:
            self._reject(file.path, file.id, str(error))
            return
        if request.is_for(run := self._context.identity().run):
            pending = _Pending(
                request=request, id=file.id, source=file.source, file=file.path, inherited=file.inherited
            )
            self._queue.append(pending)
            return
        reason = f"it is for run {request.run!r}, and the run here is {run!r}"
        self._answer(file.path, Answer(answers.IGNORED, reason, file.id))
        if file.source == "trigger" and not file.inherited:
            log.info("the request in %s is for run %r, not this one", file.path, request.run)

    def add_automatic(self, ranks: str, finding: str) -> None:
        """Queue a capture for a finding, if the run's hourly limit allows it."""
        identity, name = self._context.identity(), f"auto-{folders.stamp()}"
        try:
            request = make_request({"ranks": ranks})
            allowed = rate_limit.acquire(self._folder(name).parent, identity.auto_captures_per_hour)
        except (RequestError, OSError) as error:
            log.warning("no automatic capture can be taken in %s (%s)", self._settings.output_dir, describe(error))
            return
        if allowed:
            self._queue.append(_Pending(request=request, id=name, source="auto", finding=finding))
        else:
            log.info("no automatic capture: one was just taken, or auto_captures_per_hour is used up")

    def relay(self, plan: CapturePlan) -> None:
        """Pass a plan on to the other nodes, as a request file."""
        output_dir, run = self._settings.output_dir, self._context.identity().run
        request = dataclasses.replace(plan.request, start_step=plan.start_step, ranks=plan.ranks, run=run)
        try:
            request_files.drop(output_dir, plan.id, request)
        except OSError as error:
            log.warning(
                "capture %s cannot be passed on to the other ranks through %s (%s)",
                plan.id,
                output_dir,
                describe(error),
            )

    def dispatch(self) -> None:
        """Send the queued requests in order, as far as the job is ready for them."""
        while self._queue and self._is_ready_for(self._queue[0].request):
            with ErrorGuard(on_error=self._reject_after_error):
                self._send(self._queue[0])
            self._queue.popleft()
        waiting = {(pending.file, self._waiting_answer(pending)) for pending in self._queue}
        for file, answer in waiting - self._answered_as_waiting:
            self._answer(file, answer)
        self._answered_as_waiting = waiting

    def give_up(self) -> None:
        """This rank is stopping. Leave the queued requests to a peer if one is alive, and otherwise reject them."""
        while self._queue:
            pending = self._queue.popleft()
            # A call from code gets its answer in the rank that made it.
            if pending.source == "code" or read_plan(self._folder(pending.id)):
                continue
            if pending.file and self._live_ranks() - {self._context.identity().rank}:
                so_far = left_to_peers_text(self._context.identity().rank)
                log.info("the capture request in %s is left to the other ranks: %s", pending.file, so_far)
                self._answer(pending.file, dataclasses.replace(self._waiting_answer(pending), so_far=so_far))
            else:
                self._reject(pending.file, pending.id, answers.JOB_ENDED)

    def _is_ready_for(self, request: Request) -> bool:
        """Before the first steps, some ranks may not have started, and the step rate is unknown."""
        identity, steps = self._context.identity(), self._context.ring()
        if not steps:
            return identity.world_size == 1 and bool(identity.job)
        needs_step_rate = identity.world_size > 1 and not request.ranks.isdecimal() and request.start_step is None
        return not needs_step_rate or steps[-1].steps >= STEPS_TO_PLAN

    def _send(self, pending: _Pending) -> None:
        folder = self._folder(pending.id)
        try:
            proposal = self._propose(pending)
            plan = agree(proposal, folder)
        except RequestError as error:
            self._reject(pending.file, pending.id, str(error))
            return
        except OSError as error:
            reason = f"cannot write to {folder} ({describe(error)}); set output_dir to a writable folder"
            self._reject(pending.file, pending.id, reason)
            return
        ranks = parse_ranks(plan.ranks)
        recipients = ranks
        # Only calls from code can repeat an earlier job's id. Otherwise a rank's folder proves that it has the plan.
        if pending.inherited and pending.source != "code":
            recipients = ranks.difference(folders.rank_folders(folder))
        if unreachable := self._neighbours.post(recipients, plan):
            reason = f"{answers.NOT_RUNNING} {name_ranks(unreachable)}"
            if unreachable == ranks:
                self._reject(pending.file, pending.id, reason)
                return
            log.warning("capture %s will be incomplete: %s", plan.id, reason)
        if self._context.identity().rank in recipients:
            self._submit(plan)
        if pending.finding and not ranks <= self._live_ranks():
            self.relay(plan)
        self._answer(pending.file, accepted_answer(plan, folder))
        # Only the node that made the plan reads every rank's manifest, unless its polling rank has changed.
        if pending.file == self._settings.trigger_file and (plan is proposal or pending.inherited):
            self._status.follow(plan, folder, unreachable)

    def _propose(self, pending: _Pending) -> CapturePlan:
        request = pending.request
        plan = self._context.make_plan(request, pending.id, pending.source)
        start_step = plan.start_step
        if start_step is None and len(parse_ranks(plan.ranks)) > 1:
            margin_s = self._settings.capture_margin_s if request.margin_s is None else request.margin_s
            # Add half a polling interval, because another node may have polled just before the request appeared.
            start_step = step_ahead(self._context.ring(), margin_s + POLL_S / 2) + request.lead
        return dataclasses.replace(plan, start_step=start_step, finding=pending.finding)

    def _was_concluded(self, file: RequestFile) -> bool:
        """Return whether the previous polling rank rejected the request or saw its capture end."""
        answer = answers.read_answer(file.path)
        if answer is None or answer.request_id != file.id:
            return False
        if file.state.untrusted_reason:
            return True
        return answer.is_final and (answer.outcome is None or answer.mentions(self._folder(file.id)))

    def _save_overwritten_trigger(self) -> None:
        """Copy a queued trigger to a request file, where a peer finds it if this rank dies."""
        for index, pending in enumerate(list(self._queue)):
            if pending.file == self._settings.trigger_file:
                copy = None
                with suppress(OSError):
                    copy = request_files.drop(self._settings.output_dir, f"trigger-{pending.id}", pending.request)
                self._queue[index] = dataclasses.replace(pending, file=copy)

    def _live_ranks(self) -> set[int]:
        """Return the run's ranks on this node."""
        run, views = self._context.identity().run, live_ranks([self._settings.runtime_dir])
        return {view.identity.rank for view in views if view.identity.run == run}

    def _folder(self, capture_id: str) -> Path:
        return folders.capture_folder(self._settings.output_dir, self._context.identity().run, capture_id)

    def _waiting_answer(self, pending: _Pending) -> Answer:
        return Answer(answers.ACCEPTED, waiting_text(self._context.identity().run), pending.id)

    def _ignore_untrusted(self, file: RequestFile, cause: str) -> None:
        reason = f"{cause}, and in a world-writable folder only the job's user and root can request captures"
        self._context.warnings.warn("untrusted request", f"the capture request in {file.path} is ignored: {reason}")
        self._context.warnings.reset("untrusted request")  # This allows a few more lines, but not a flood.
        with suppress(OSError):
            answers.write_answer(file.path, Answer(answers.IGNORED, reason, file.id))

    def _reject_after_error(self, error: Exception) -> None:
        self._reject(self._queue[0].file, self._queue[0].id, f"stepwatch had an internal error ({describe(error)})")

    def _reject(self, file: Path | None, request_id: str, reason: str) -> None:
        log.warning("the capture request %s is rejected: %s", f"in {file}" if file else request_id, reason)
        self._answer(file, Answer(answers.REJECTED, reason, request_id))

    def _answer(self, file: Path | None, answer: Answer) -> None:
        # `stepwatch capture` removes its request file when it gives up, and then nobody would read the answer.
        if file and (file == self._settings.trigger_file or os.path.exists(file)):
            self._status.write(file, answer)
