"""Segments with valid checksums and invalid contents. Each is read or skipped, and breaks no command or scrape."""

import json
import random
import struct
from array import array

from stepwatch import cli
from stepwatch.daemon.collector import NodeCollector
from stepwatch.daemon.collectors.findings import collect_findings
from stepwatch.daemon.collectors.segments import collect_segments
from stepwatch.daemon.monitor import NodeMonitor
from stepwatch.segment import layout
from stepwatch.segment.history import HistoryPoint, HistoryWriter
from stepwatch.segment.reader import read_folder
from stepwatch.segment.snapshot import Device, StallInfo, TimeBreakdown

from support.segments import WrittenRank
from support.site import Scrape

NUMBERS = [0, 1, 5e-324, 1e-300, 1e-9, 0.5, 2**53, 2**64, 1e17, 9e29, 1e300, 1.7e308]
ODDITIES = [-1, 10**400, float("nan"), float("inf"), None, True, [], {}, [[], 0, 0]]
TEXTS = ["", "data", "host", "device", "finished", "[/bold]<b>\x1b[2J\n\0", "\udc80", "x" * 300]
ROUNDS = 60


def busy_rank(folder, number):
    """From step 150 on, rank 1 waits for data and rank 0 for rank 1, so every rule has something to work on."""
    rank = WrittenRank(folder, rank=number, world_size=2, peak_flops=1e12, stall_s=1.0)
    history, point = HistoryWriter(), HistoryPoint(0, regions=(0.0, 0.0))
    for name in ("data", "forward"):
        history.add_region(name)
        rank.region(name, 0.1, 0.2)
    for step in range(1, 201):
        late, spike = 0.4 * (step > 150), 3 * (step == 195)
        elapsed, data = point.elapsed + 0.2 + late + spike, point.regions[0] + 0.01 + late * number + spike
        wait = point.wait + late * (1 - number)
        point = HistoryPoint(step, step, 1000 + elapsed, elapsed, wait, tokens=step, regions=(data, 0.1 * step))
        history.add(point)
    rank.snapshot.breakdown = TimeBreakdown(
        goodput={"productive": 40.0, "data": 20.0},
        began=1.7e9,
        clock="host",
        own_seconds=point.elapsed - point.wait,
        wait_seconds=point.wait,
        history=history.history(),
    )
    rank.snapshot.work, rank.snapshot.captures = {"tokens": 1.0, "flops": 1.0}, {"ok": 1}
    rank.snapshot.device = Device(name="cuda:0", uuid="u", recent={"p50": 0.1}, allocator={"peak": 1})
    rank.snapshot.stall_info = StallInfo(line="train.py:1", collectives={"0": 5})
    rank.step(*[0.2] * 12)
    return rank


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def corrupt_document(document, rng):
    for _ in range(rng.randint(1, 4)):
        holder, key = rng.choice(list(places(rng.choice([document, document.get("accounts") or document]))))
        if rng.random() < 0.25 and isinstance(holder, dict):
            holder[rng.choice(TEXTS)] = holder.pop(key)
        elif rng.random() < 0.1:
            holder[key] = rng.choice(ODDITIES)
            return
        elif not isinstance(holder[key], dict | list):
            holder[key] = rng.choice(TEXTS if isinstance(holder[key], str) else NUMBERS)


def corrupt_table(values, width, rng):
    """A run of rows in one column is set, scaled or shifted."""
    column, rows = rng.randrange(width), len(values) // width
    first, last = sorted(rng.choice([0, rows - 1, rows, rng.randrange(rows)]) for _ in range(2))
    scale, shift = rng.choice([(0, rng.choice(NUMBERS)), (rng.choice(NUMBERS), 0), (1, rng.choice(NUMBERS))])
    for index in range(first * width + column, last * width, width):
        values[index] = values[index] * scale + shift


def corrupt(rank, rng):
    encoded = rank.encoded()
    end = 4 + struct.unpack_from("<I", encoded)[0]
    document, packed = json.loads(encoded[4:end]), bytearray(encoded[end:])
    header = document["accounts"]["history_table"]
    start, stop = header["start"], header["end"]
    points = array("d", packed[start:stop])
    for _ in range(rng.randint(0, 3)):
        corrupt_table(points, len(header["columns"]) + len(header["regions"]), rng)
    packed[start:stop] = points.tobytes() if rng.random() < 0.95 else rng.randbytes(stop - start)
    if rng.random() < 0.2:
        packed[:start] = rng.randbytes(start)  # the histograms
    if rng.random() < 0.7:
        corrupt_document(document, rng)
    text = json.dumps(document).encode()
    rank.writer.publish(struct.pack("<I", len(text)) + text + packed)

    ring = [float(value) for step in range(1, 13) for value in (0.2, step, 1.7e9, step, step, step, step)]
    for _ in range(rng.randint(0, 3)):
        corrupt_table(ring, 7, rng)
    for step in range(1, 13):
        rank.writer.add_step((step, step, *ring[7 * step - 7 : 7 * step], 0))
    rank.writer.set_position(rng.choice([layout.NO_STEP, 13, 2**63 - 1]), rng.choice([0.0, 0.0, 0.0, 1e-9, 1e300]))


def refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def test_hostile_contents_break_no_command_finding_or_scrape(site, capsys, monkeypatch, warnings):
    monkeypatch.setattr("stepwatch.daemon.collectors.gpus.GpuSource.start", lambda self, **_: self._polled.set())
    monkeypatch.setattr("stepwatch.runtime.stack_requests._await", lambda *_: None)  # no process is there to answer
    site.runtime.mkdir()
    rng, kinds, skipped = random.Random(0), set(), 0
    ranks, healthy = [busy_rank(site.runtime, number) for number in (0, 1)], WrittenRank(site.runtime, run="healthy")
    healthy.step(0.5)
    for _ in range(ROUNDS):
        for rank in ranks:
            corrupt(rank, rng) if rng.random() < 0.7 else rank.publish()
        skipped += len(read_folder(site.runtime)[1])

        assert cli.main(["status", "--json"]) == 0
        kinds |= {each["kind"] for each in json.loads(capsys.readouterr().out, parse_constant=refuse)["findings"]}
        for command in (["status"], ["top", "--once"], ["report", "-o", str(site.folder / "report.html")]):
            assert cli.main(command) == 0
        shown = capsys.readouterr().out + (site.folder / "report.html").read_text()
        assert ("healthy" in shown, "\x1b" in shown) == (True, False)

        sources = {"segments": collect_segments, "findings": collect_findings}
        monitor = NodeMonitor(site.runtime, linger_s=60)
        text = NodeCollector(monitor.node, sources).scrape().decode()
        scrape = Scrape("".join(line for line in text.splitlines(True) if line.startswith("stepwatch_source_up")))
        assert [sample.value for sample in scrape.samples] == [1, 1], warnings()[-1]
        assert 'stepwatch_steps_total{rank="0",run="healthy"} 1.0' in text
        monitor.poll(has_live_rank=True)
    assert kinds >= {"straggler", "stall", "spike"}
    assert 0 < skipped < ROUNDS
    assert [warning for warning in warnings() if warning.startswith("cannot ")] == []
