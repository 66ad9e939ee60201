"""One run of stepwatch in a rank, from `start()` to `stop()`: builds the parts, and starts and stops them in order."""

import time

import torch

from stepwatch import streams
from stepwatch.accounting import collectives
from stepwatch.accounting.time_accounting import TimeAccounting
from stepwatch.config import Settings
from stepwatch.log import ErrorGuard, WarnOnce, log
from stepwatch.profiler.context import RankContext
from stepwatch.profiler.controller import CaptureController, Ending
from stepwatch.profiler.signals import SignalTrigger
from stepwatch.profiler.triggers import TriggerPoller
from stepwatch.rank.activity import ActivityProbe
from stepwatch.rank.daemon_supervisor import DaemonSupervisor
from stepwatch.rank.dispatcher import MailboxDispatcher
from stepwatch.rank.flight_recorder import FlightRecorder
from stepwatch.rank.job_record import RecordClient
from stepwatch.rank.neighbours import Neighbours
from stepwatch.rank.node import Node, describe_rank
from stepwatch.rank.overhead import OverheadEstimate
from stepwatch.rank.recorder import Recorder
from stepwatch.rank.side_thread import SideThread, Task
from stepwatch.rank.stack_dump import StackDump
from stepwatch.rank.watchdog import StallWatchdog
from stepwatch.sampler.places import PlaceSampler
from stepwatch.segment.snapshot import Snapshot, encode
from stepwatch.segment.writer import SegmentWriter

# The longest that the job waits for the side thread. It gets this far only if the runtime folder hangs.
_START_WAIT_S = 30.0
_WAIT_S = 5.0


class Telemetry:
    def __init__(self, settings: Settings, began: float) -> None:
        """`began` is the monotonic time that goodput counts from."""
        self.settings = settings
        self.warnings = warnings = WarnOnce()
        self.enabled = True
        self._crashed = False
        self._writer = writer = SegmentWriter()
        self.node = Node(settings, writer, warnings)
        context = RankContext(
            settings=settings,
            warnings=warnings,
            identity=lambda: self.node.identity,
            ring=writer.ring,
            region_names=lambda: list(writer.names),
            device=lambda: self.recorder.device.name,
        )
        self.captures = CaptureController(context, relay=lambda plan: self._triggers.relay(plan))
        self.recorder: Recorder = Recorder(settings, warnings, writer, self.captures, lambda: self._side.wake())
        self.steps, self.regions, self.threads = self.recorder.steps, self.recorder.regions, self.recorder.threads
        self.accounting = TimeAccounting(
            writer=writer,
            threads=self.threads,
            steps=self.steps,
            regions=self.recorder.table,
            device=self.recorder.device,
            began=began,
        )
        self.places = PlaceSampler(writer, self.threads, self.steps.state, self.recorder.device)
        self._neighbours = neighbours = Neighbours(self.node)
        self.daemon = DaemonSupervisor(settings, neighbours, warnings)
        self._record = RecordClient(settings, self.node, warnings)
        self._overhead = OverheadEstimate(self.recorder)
        self._stacks = StackDump(self.node.path)
        self._flight_recorder = FlightRecorder(context)
        self._watchdog = StallWatchdog(
            state=self.steps.state,
            writer=writer,
            probe=ActivityProbe(self.recorder, writer, self.accounting.waits),
            stall_s=settings.stall_s,
            inspect=lambda: self._stacks.inspect(self.threads.training_id),
        )
        self._triggers: TriggerPoller = TriggerPoller(context, neighbours, self.captures.submit)
        self._dispatcher = MailboxDispatcher(self.captures, self._triggers, self._stacks, self._watchdog)
        self._signal = SignalTrigger(settings, warnings, self.captures.on_signal)
        self._side: SideThread = SideThread(self._periodic_tasks(), self.recorder.flush_backlog)
        guard = ErrorGuard("an internal error at a step boundary ({error}); training goes on. Please report it.")
        self.steps.call_before_next(guard.wrap(self._on_first_step))
        self.steps.listen(guard.wrap(self._on_sampled_step))

    @property
    def rank(self) -> int:
        return self.node.identity.rank

    def _periodic_tasks(self) -> list[Task]:
        return [
            # This comes first: file access lets go of the GIL, and gets it back only at some of the job's lines.
            Task("sampling the training thread's place", 1, lambda: self.places.sample(self._side.tick)),
            Task("reading the mailbox", 1, self._read_mailbox),
            Task("checking for a stall", 1, self._check_progress),
            Task("publishing metrics", 4, self._publish, every_ticks_at_first=2),
            Task("checking the runtime folder", 4, self._register),
            Task("looking for a device", 4, self.recorder.device.finder.search_again),
            Task("checking the trigger file's poller", 4, self._triggers.check),
            Task("checking the daemon", 4, lambda: self.daemon.check(self._uses_nvidia_gpu())),
        ]

    def open(self) -> None:
        """Do what must happen on the calling thread, and start the side thread."""
        self._signal.claim()  # first, because until then the signal would kill the job
        streams.reserve_standard_descriptors()
        self._stacks.reserve_signal()
        self.threads.adopt_current()
        self.accounting.install_hooks()
        self.captures.open()
        self._wait_until_connected = self._side.submit("starting", self._connect)
        self._side.start()

    def wait_until_connected(self) -> None:
        self._wait_until_connected(_START_WAIT_S)

    def _connect(self) -> None:
        self._register()
        self._triggers.open()
        self.daemon.connect()
        identity, ways = self.node.identity, [f"touch {self.settings.trigger_file}"]
        if identity.local_rank or not self._neighbours.is_lowest_rank():  # the node's first rank says the rest
            log.info("%s is pid %d", describe_rank(identity), identity.pid)
            return
        if self._signal.offered:
            ways.insert(0, f"kill -{self.settings.signal[3:]} {identity.pid}")
        who, metrics = describe_rank(identity), self.daemon.describe()
        log.info("%s is pid %d; %s; for a trace: %s", who, identity.pid, metrics, " or ".join(ways))

    def _on_first_step(self) -> None:
        self._signal.claim()
        collectives.hooks.attach(self.accounting.waits)
        # This also publishes whether the rank has taken the signal, which launchers go by.
        self._side.submit("registering the rank", lambda: self._register(first_step=True))(_WAIT_S)
        collectives.hooks.finder.update(self.rank, self.captures.context.topology, is_first_step=True)

    def _on_sampled_step(self, now: float) -> tuple[int, float]:
        due = self.accounting.sample(now)
        self._signal.reclaim()
        self.places.find_loop(now)
        collectives.hooks.finder.update(self.node.identity.rank, self.captures.context.topology)
        return due

    def _register(self, first_step: bool = False) -> None:
        if self.node.register(self._encode_snapshot, first_step):
            self.threads.follow_segment()
        if self.node.intact:  # otherwise the folder may be a link, or another user's
            self._stacks.open()
            self._record.check()

    def _uses_nvidia_gpu(self) -> bool:
        """ROCm builds of torch call AMD's GPUs `cuda` too."""
        return (self.recorder.device.name or "").startswith("cuda") and not torch.version.hip

    def _read_mailbox(self) -> None:
        for message in self.node.messages():
            self._dispatcher.dispatch(message)

    def _check_progress(self) -> None:
        part, seconds = self._watchdog.poll(self.accounting.usual_step_seconds)
        if self._watchdog.stall_info:
            self._flight_recorder.describe(self._watchdog.stall_info, self._watchdog.stalled_since)
        if part or self._watchdog.stall_info:
            self.accounting.advance(part, seconds)
            self.node.publish(self._encode_snapshot())

    def _publish(self) -> None:
        if not self._watchdog.stall_info:  # otherwise `_check_progress` has just done it
            self.accounting.advance()
            self.node.publish(self._encode_snapshot())

    def _encode_snapshot(self, ended: str | None = None) -> bytes:
        with self.recorder.lock:  # the snapshot shares its histograms with the aggregates
            return encode(self._snapshot(ended))

    def _snapshot(self, ended: str | None) -> Snapshot:
        recorder, taken = self.recorder, time.monotonic()
        recorder.flush()
        work, device = recorder.steps.work, recorder.device
        in_threads = self._side.cpu_seconds + self._triggers.cpu_seconds
        measured_cost = in_threads + device.cost + recorder.steps.listener_seconds
        layout = self.accounting.layout(self.node.identity.world_size)
        return Snapshot(
            identity=self.node.identity,
            taken=taken,
            ended=ended,
            signal=self._signal.owned,
            steps=recorder.steps.aggregate.timed,
            regions={name: region.timed for name, region in recorder.table.aggregates.copy().items()},
            work=work.totals(),
            gauges=recorder.gauges.snapshot(),
            captures=self.captures.outcomes,
            dropped={"bad_count": work.rejected, **device.dropped},
            background_seconds=in_threads,
            overhead_seconds=measured_cost + self._overhead.of_calls(self.accounting.waits.count),
            device=recorder.device_snapshot(),
            breakdown=self.accounting.breakdown(self.node.identity, layout),
            layout=layout,
            places=self.places.samples(),
            stall_info=self._watchdog.stall_info,
            activity=self._watchdog.activity(),
            last_expected_pause=self._watchdog.last_expected_pause,
            stack_signal=self._stacks.signal,
            thread=self.threads.training_id,
        )

    def close(self, crashed: bool) -> None:
        """End the open step and the captures. Call `disconnect` afterwards, even if this raises."""
        self.enabled, self._crashed = False, crashed
        self._signal.disarm()
        self.steps.close(Ending.RAISED if crashed else Ending.LEFT)
        self._triggers.stop_dispatching()
        if self._side.running:  # so that a request which has just been passed on gets its answer
            self._side.submit("reading the mailbox", self._read_mailbox)(_WAIT_S)
        self.recorder.device.close()
        began, profiling = time.monotonic(), self.captures.profiling
        self.captures.close(self.steps.state.last_number + 1, crashed)
        if profiling:
            self.steps.state.excluded.add("capture", time.monotonic() - began)

    def disconnect(self) -> None:
        """Wait for the side thread to publish the last snapshot and end. If this is interrupted, call it again."""
        self._side.submit("stopping", self._publish_and_leave)
        self._side.stop()
        self._cut_off()
        self._side.join(_WAIT_S)

    def _publish_and_leave(self) -> None:
        self._side.stop()  # first, because one more tick would register the finished rank again
        try:
            self.accounting.finish()
            encoded = self._encode_snapshot("crashed" if self._crashed else "finished")
            self.node.publish(encoded)
            if self.steps.state.count:
                self.node.write_final_snapshot(encoded)
        finally:
            self._triggers.close()
            self._writer.detach()
            self.node.close()
        self._record.wait_until_recorded(has_stepped=self.steps.state.count > 0, has_failed=self._crashed)

    def _cut_off(self) -> None:
        self.enabled = False
        self.steps.state.close()
        self.threads.release()
        self.recorder.device.switch_off()
        self.accounting.remove_hooks()

    def forget_in_fork(self) -> None:
        """In a forked child, cut off whatever is still open from the parent's segment, device and trace."""
        self._cut_off()
        self.captures.forget_in_fork()
        self._writer.detach()
