"""Two hours of a simulated cluster's metrics, on which `promtool test rules` evaluates the alerts."""

import json
import subprocess

import yaml

from support.prometheus import RULES
from support.site import program

MINUTES = 120
ONSET = 40  # the minute at which a fault begins
ALERTS = {rule["alert"]: rule for group in yaml.safe_load(RULES[1].read_text())["groups"] for rule in group["rules"]}
GIB = 2**30


def changes(before, after, at=ONSET, until=MINUTES):
    return lambda minute: after if at <= minute < until else before


class Cluster:
    """Series with one sample per minute. A value is a number or a function of the minute. None means no sample."""

    def __init__(self, ranks=("a", "a", "b", "b"), lean=False):
        self.series, self.nodes, self.lean = {}, ranks, lean
        for node in set(ranks):
            self.gauge("up", 1, instance=node)
            for name, value in {"scheduled": 0, "segments_skipped": 0, "host_memory_available_bytes": 64 * GIB}.items():
                self.gauge(name, value, instance=node)
            for source in ("segments", "nvml"):
                self.gauge("source_up", 1, instance=node, source=source)
        for rank in range(len(ranks)):
            self.state(rank, "running")
            self.own(rank, 0.9)
            self.step_time(rank, 1.0)
            self.data(rank, 0.02)
            self.counter("steps_total", 60, **self.rank(rank))
            self.gauge("start_timestamp_seconds", 0, **self.rank(rank))
            self.progress(rank)
            self.gauge("peer_group_info", 1, **self.rank(rank), group="all")
            self.gauge("allocator_peak_bytes", 70 * GIB, **self.rank(rank))
            self.gauge("allocator_allocated_bytes", 30 * GIB, **self.rank(rank))
            self.gauge("rank_gpu_info", 1, **self.rank(rank) | self.gpu(rank))
            self.gauge("gpu_memory_capacity_bytes", 80 * GIB, **self.gpu(rank))
            self.gauge("gpu_throttled", 1, **self.gpu(rank), reason="power_cap")
            self.counter("gpu_xid_events_total", 0, **self.gpu(rank))
            self.gauge("gpu_ecc_errors_total", 3, **self.gpu(rank), kind="uncorrected")

    def rank(self, rank):
        return {"instance": self.nodes[rank], "run": "x", "rank": rank}

    def gpu(self, rank):
        return {"instance": self.nodes[rank], "gpu": rank, "uuid": f"GPU-{rank}"}

    def gauge(self, name, value, **labels):
        matchers = ",".join(f'{key}="{text}"' for key, text in sorted({"job": "stepwatch", **labels}.items()))
        values = [value(minute) if callable(value) else value for minute in range(MINUTES)]
        self.series[f"{name if name == 'up' else f'stepwatch_{name}'}{{{matchers}}}"] = values

    def flag(self, name, value, **labels):
        """Add a gauge of 0 or 1. With detail=lean, its zeros are not exported."""
        self.gauge(name, lambda minute: int(value(minute)) or (None if self.lean else 0), **labels)

    def counter(self, name, per_minute, **labels):
        rises = [_at(per_minute, minute) for minute in range(MINUTES)]
        self.gauge(name, lambda minute: sum(rises[:minute]), **labels)

    def state(self, rank, state):
        for each in ("running", "stalled", "finished", "dead"):
            self.flag("rank_state", lambda minute, each=each: _at(state, minute) == each, **self.rank(rank), state=each)

    def progress(self, rank, steps_until=MINUTES, active_until=MINUTES):
        for name, last in {"step": steps_until, "activity": active_until}.items():
            self.gauge(f"last_{name}_timestamp_seconds", lambda m, last=last: 60 * min(m, last), **self.rank(rank))

    def hang(self, *ranks, until=ONSET + 25):
        """These ranks stop at the onset, and their job is cancelled at the minute `until`."""
        for rank in ranks:
            self.progress(rank, steps_until=ONSET, active_until=ONSET)
            self.state(rank, lambda m: "running" if m < ONSET else "stalled" if m < until else "finished")

    def own(self, rank, share):
        self.counter("own_seconds_total", lambda minute: 60 * _at(share, minute), **self.rank(rank))
        self.counter("wait_seconds_total", lambda minute: 60 - 60 * _at(share, minute), **self.rank(rank))

    def data(self, rank, share):
        for part, of in {"data": lambda spent: spent, "productive": lambda spent: 1 - spent}.items():
            self.counter("goodput_seconds_total", lambda m, of=of: 60 * of(_at(share, m)), **self.rank(rank), part=part)

    def step_time(self, rank, seconds):
        self.gauge(
            "step_recent_seconds", seconds, **self.rank(rank), stat="p50", clock="device" if self.lean else "host"
        )

    def everywhere(self, change, value):
        for rank in range(len(self.nodes)):
            change(rank, value)

    def silence(self, node, at, up=0, until=MINUTES):
        """Make the node's daemon unreachable. With `up=None`, Prometheus's target for it is removed too."""
        for name, values in self.series.items():
            if f'instance="{node}"' in name:
                values[at:until] = [up if name.startswith("up") else None] * (until - at)

    def fires(self, folder, *expected, at=0):
        """Assert that only the `expected` (name, labels, summary) alerts ever fire, and that they do at minute `at`."""
        ever = f'count by (alertname) (count_over_time(ALERTS{{alertstate="firing"}}[{MINUTES}m])) > bool 0'
        names = sorted({name for name, _, _ in expected})
        test = {
            "interval": "1m",
            "input_series": [
                {"series": name, "values": _series_notation(values)} for name, values in self.series.items()
            ],
            "promql_expr_test": [
                {
                    "expr": ever,
                    "eval_time": f"{MINUTES - 1}m",
                    "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in names],
                }
            ],
            "alert_rule_test": [
                {
                    "alertname": name,
                    "eval_time": f"{at}m",
                    "exp_alerts": [
                        {
                            "exp_labels": {key: str(text) for key, text in labels.items()} | ALERTS[name]["labels"],
                            "exp_annotations": ALERTS[name]["annotations"] | {"summary": summary},
                        }
                        for each, labels, summary in expected
                        if each == name
                    ],
                }
                for name in names
            ],
        }
        (folder / "test.yml").write_text(json.dumps({"rule_files": list(map(str, RULES)), "tests": [test]}))
        command = [program("promtool"), "test", "rules", folder / "test.yml"]
        checked = subprocess.run(command, capture_output=True, text=True)
        assert checked.returncode == 0, checked.stdout + checked.stderr

    def is_quiet(self, folder):
        self.fires(folder)


def _at(value, minute):
    return value(minute) if callable(value) else value


def _series_notation(values):
    return " ".join("stale" if value is None else f"{value:f}" for value in values)
