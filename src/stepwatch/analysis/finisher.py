"""The finisher: a short-lived process that turns a raw trace into a published capture.

It never imports torch. The raw trace stays until the result is published, so killing the finisher loses nothing.
"""

import contextlib
import gzip
import os
import shutil
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from stepwatch.analysis import TraceError, analyse, compare
from stepwatch.files import replacing, write_text
from stepwatch.formatting import describe
from stepwatch.locks import LockFile
from stepwatch.ranks import parse_ranks
from stepwatch.tracing import folders, quota
from stepwatch.tracing.manifest import FinisherJob, Manifest, publish_manifest, read_job, write_pending

_NICENESS = 10
_CHUNK_BYTES = 1 << 20
_MAX_RANKS_TO_COMPARE_EARLY = 32
_LOCK_WAIT_S = 3600


def finish(scratch: Path, wait_s: float = 0.0) -> Manifest | None:
    """Finish the capture in a scratch folder. Return None if it is gone, or another process is finishing it.

    Raises OSError if the job file cannot be read or the result cannot be written. The raw trace is then kept.
    """
    try:
        lock = LockFile(scratch / "lock")
    except FileNotFoundError:
        return None
    with contextlib.closing(lock):
        if not lock.acquire(wait_s=wait_s) or not (scratch / folders.JOB).exists():
            return None
        if (job := read_job(scratch)) is None:
            raise OSError(0, f"its {folders.JOB} is damaged")
        folder = _rank_folder(job)
        try:
            manifest = _publish(scratch, folder, job)
        except OSError as error:
            reason = f"{describe(error)}. The raw trace is kept: run `stepwatch finish {scratch}` on its node"
            with contextlib.suppress(OSError):
                publish_manifest(folder, replace(job.manifest, outcome="failed", reason=reason))
            raise
        shutil.rmtree(scratch, ignore_errors=True)
    return manifest


def _rank_folder(job: FinisherJob) -> Path:
    """Return the job's folder. If the rank never got to create it, choose it now in the way that the rank would."""
    folder, manifest = job.rank_folder.path, job.manifest
    if os.path.isdir(folder):
        return folder
    return folders.rank_folder(folders.capture_folder(folder.parents[2], manifest.run, manifest.id), manifest.rank)


def _publish(scratch: Path, folder: Path, job: FinisherJob) -> Manifest:
    folder.mkdir(parents=True, exist_ok=True)
    for leftover in folder.glob(".*.tmp"):  # from a finisher that was killed
        leftover.unlink(missing_ok=True)
    with _heartbeat(folder, job.manifest, scratch):
        is_first = _create_traces_folder(folder.parent)
        if job.manifest.device == "npu":
            manifest = _publish_ascend(folder, job.manifest)
        else:
            manifest = _publish_kineto(scratch, folder, job)
        write_comparison(folder.parent, manifest)
        other_ranks = len(parse_ranks(manifest.ranks)) - 1
        if is_first or not other_ranks:
            manifest = replace(manifest, warnings=manifest.warnings + _prune(folder.parent, manifest, job.quota_bytes))
    publish_manifest(folder, manifest)
    return manifest


def _create_traces_folder(capture: Path) -> bool:
    """Return whether this call created it. That is true for one rank only, even on a shared file system."""
    try:
        (capture / folders.TRACES).mkdir()
    except FileExistsError:
        return False
    return True


def _prune(capture: Path, manifest: Manifest, quota_bytes: int) -> list[str]:
    """Make room for the whole capture, assuming that each of its ranks writes as much as this one."""
    expected = len(parse_ranks(manifest.ranks)) * sum(quota.size_of(capture / name) for name in manifest.files)
    still_to_come = max(expected - quota.size_of(capture), 0)
    return quota.prune(capture.parents[1], quota_bytes, keep=capture, still_to_come=still_to_come)


@contextlib.contextmanager
def _heartbeat(folder: Path, manifest: Manifest, scratch: Path) -> Iterator[None]:
    done = threading.Event()

    def beat() -> None:
        while not done.wait(folders.HEARTBEAT_S):
            write_pending(folder, manifest, "finishing", raw_trace=scratch)

    write_pending(folder, manifest, "finishing", raw_trace=scratch)
    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _publish_kineto(scratch: Path, folder: Path, job: FinisherJob) -> Manifest:
    manifest, raw = job.manifest, scratch / folders.RAW
    _rename_non_steps(raw, job.not_steps)
    warnings, files = list(manifest.warnings), []
    try:
        analysis = analyse(
            raw,
            folder,
            title=f"Run {manifest.run}, rank {manifest.rank}",
            rank=manifest.rank,
            regions=job.regions,
            notes=_notes(manifest),
            device_expected=manifest.device is not None,
            flops=manifest.request["flops"],
            scratch=scratch,
            import_path=job.import_path,
        )
    except TraceError as error:
        kept = folder / "unreadable-trace.json.gz"
        _compress(raw, kept, staging=folder)
        reason = f"the profiler's trace cannot be read ({error}); is scratch_dir full?"
        return replace(manifest, outcome="failed", reason=reason, files=[f"{folder.name}/{kept.name}"])
    except Exception as error:  # The trace is still worth having without its tables.
        warnings.append(f"the tables and the summary could not be made ({describe(error)})")
    else:
        warnings += analysis.warnings
        files = [f"{folder.name}/{name}" for name in analysis.files]
        if manifest.request["cpu"] and (missing := sorted(set(manifest.steps) - set(analysis.steps))):
            reason = f"the trace lacks {len(missing)} of the recorded steps, from step {missing[0]}"
            manifest = replace(manifest, outcome="partial", reason=manifest.reason or reason)
    return replace(manifest, warnings=warnings, files=[_publish_trace(raw, folder, manifest), *files])


def _publish_trace(raw: Path, folder: Path, manifest: Manifest) -> str:
    name = f"{folders.TRACES}/rank-{manifest.rank}-step-{manifest.steps[0]}.pt.trace.json.gz"
    _compress(raw, folder.parent / name, staging=folder)  # Trace tools take every file in `traces/` for a trace.
    return name


def _publish_ascend(folder: Path, manifest: Manifest) -> Manifest:
    """List the folder that torch_npu has written, and may still be analysing."""
    if not any(path.is_file() for path in (folder / folders.NPU).rglob("*")):
        return replace(manifest, outcome="failed", reason="the NPU profiler wrote nothing; see the job's log")
    files = [f"{folder.name}/{folders.NPU}", f"{folder.name}/{folders.SUMMARY}"]
    timeline = next((folder / folders.NPU).rglob("trace_view.json"), None)
    if timeline and not manifest.request["npu_async"]:
        files.insert(0, _publish_trace(timeline, folder, manifest))
    lines = [f"torch_npu's own results are in `{folders.NPU}/`.", *_notes(manifest)]
    write_text(folder / folders.SUMMARY, "\n\n".join([f"# Rank {manifest.rank}", *lines]) + "\n")
    return replace(manifest, files=files)


def _compress(source: Path, target: Path, *, staging: Path) -> None:
    """Gzip a trace byte for byte, because trace tools depend on how the profiler lays it out."""
    with replacing(target, staging) as temporary, source.open("rb") as raw, temporary.open("wb") as file:
        with gzip.GzipFile("", "wb", compresslevel=6, fileobj=file) as packed:
            shutil.copyfileobj(raw, packed, _CHUNK_BYTES)
        file.flush()
        os.fsync(file.fileno())  # The raw trace is deleted next.


def _rename_non_steps(raw: Path, numbers: list[int]) -> None:
    """Rename the step spans whose fetch found the data loader empty. A step's span opens before its fetch."""
    for number, count in Counter(numbers).items():
        step, other = f'"ProfilerStep#{number}"'.encode(), f'"NotAStep....#{number}"'.encode()
        renamed = len(_offsets(raw, other))  # by an earlier finisher that was killed
        with raw.open("r+b") as file:
            for offset in _offsets(raw, step)[: max(count - renamed, 0)]:
                file.seek(offset)
                file.write(other)


def _offsets(path: Path, needle: bytes) -> list[int]:
    """Find every occurrence of `needle` in a file, reading it in chunks."""
    offsets, start, text = [], 0, b""
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            kept = text[-(len(needle) - 1) :]
            start, text = start + len(text) - len(kept), kept + chunk
            at = -1
            while (at := text.find(needle, at + 1)) >= 0:
                offsets.append(start + at)
    return offsets


def _cause(manifest: Manifest) -> list[str]:
    return [f"Taken automatically, because {manifest.finding}."] if manifest.finding else []


def _notes(manifest: Manifest) -> list[str]:
    """Return the sentences about the capture itself that go into its summary."""
    notes = [f"Partial: {manifest.reason}."] if manifest.reason else []
    notes += _cause(manifest)
    notes += [f"{warning[:1].upper()}{warning[1:]}." for warning in manifest.warnings]
    medians = [f"{seconds * 1e3:,.1f} ms {when}" for when, seconds in vars(manifest.step_seconds).items() if seconds]
    cost = f"The capture held the rank up for {manifest.blocked_seconds * 1e3:,.0f} ms."
    return [*notes, f"{cost} Median step: {', '.join(medians)}." if medians else cost]


def write_comparison(capture: Path, manifest: Manifest, even_if_incomplete: bool = False) -> None:
    """Write a comparison of the ranks that have finished.

    In a capture of many ranks this does nothing until all have finished, unless `even_if_incomplete` is set.
    """
    ranks = parse_ranks(manifest.ranks)
    waits_for_all = len(ranks) > _MAX_RANKS_TO_COMPARE_EARLY and not even_if_incomplete
    if waits_for_all and not all((folders.rank_folder(capture, rank) / folders.DIGEST).exists() for rank in ranks):
        return
    compared = None
    while True:
        candidates = [each / folders.DIGEST for each in folders.rank_folders(capture).values()]
        digests = [path for path in candidates if path.exists()]
        # If a rank has finished meanwhile, compare again: our write may have replaced its more complete one.
        if len(digests) < 2 or digests == compared:
            return
        text = compare(digests, title=f"Run {manifest.run}, ranks compared", lead=_cause(manifest))
        write_text(capture / folders.SUMMARY, text)
        compared = digests


def main() -> None:
    with contextlib.suppress(OSError):
        os.nice(_NICENESS)
        # If memory runs out, the kernel should kill this process and not the job.
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        finish(Path(sys.argv[1]), wait_s=_LOCK_WAIT_S)
    except OSError as error:
        sys.exit(describe(error))


if __name__ == "__main__":
    main()
