"""Gathers samples, and renders them in Prometheus's text format, version 0.0.4.

prometheus-client would give the same text, but it validates every name of every sample, which takes 14 ms per scrape.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping

from stepwatch.daemon.metric_types import RANK, Labels, Metric, rank_labels
from stepwatch.daemon.metrics import METRICS
from stepwatch.daemon.totals import Buckets
from stepwatch.segment.histogram import EDGES
from stepwatch.segment.reader import RankView

_PREFIX = "stepwatch_"
_NOT_FINITE = {"inf": "+Inf", "-inf": "-Inf", "nan": "NaN"}


class MetricBuilder:
    """Holds one source's samples for one scrape, less those that `detail=lean` leaves out.

    A rank's metrics follow that rank's setting. The other metrics are lean only if all of `ranks` are.
    """

    def __init__(self, ranks: Iterable[RankView] = ()) -> None:
        self._lines: defaultdict[str, list[str]] = defaultdict(list)  # by metric
        is_lean = {rank_labels(view): view.identity.detail == "lean" for view in ranks}
        self._lean_ranks = {rank for rank, lean in is_lean.items() if lean}
        self._lean_node = all(is_lean.values())

    def add(self, name: str, labels: Labels, value: float | None) -> None:
        """Add a sample. A value of None was not measured, and is left out."""
        metric = METRICS[name]
        if value is not None and not (self._lean_ranks and self._leaves_out(metric, labels, value)):
            self._lines[name].append(_line(name, metric.labels, labels, value))

    def add_info(self, name: str, labels: Mapping[str, str]) -> None:
        """Add a sample of 1 whose label names are not known in advance. They must be valid names."""
        self._lines[name].append(_line(name, tuple(labels), tuple(labels.values()), 1))

    def add_histogram(self, name: str, labels: Labels, edges: range, buckets: Buckets) -> None:
        """Add a histogram whose upper bounds are those at the indexes `edges` of EDGES."""
        names, lines = METRICS[name].labels, self._lines[name]
        # Format the labels once, and split them where `le`'s value goes. No escaped value has a newline.
        before, after = _template(f"{name}_bucket", (*names, "le")).format(*_escaped(labels), "\n").split("\n")
        counts = zip(_bounds(edges), buckets.cumulative, strict=True)
        lines += [f"{before}{bound}{after} {_count(count)}\n" for bound, count in counts]
        lines.append(_line(f"{name}_count", names, labels, buckets.cumulative[-1]))
        lines.append(_line(f"{name}_sum", names, labels, buckets.sum))

    def text(self) -> str:
        return "".join([_header(METRICS[name]) + "".join(lines) for name, lines in self._lines.items()])

    def _leaves_out(self, metric: Metric, labels: Labels, value: float) -> bool:
        is_lean = labels[:2] in self._lean_ranks if metric.labels[:2] == RANK else self._lean_node
        return is_lean and not metric.lean.serves(labels, value)


def _header(metric: Metric) -> str:
    help_text = metric.help.replace("\\", r"\\").replace("\n", r"\n")
    return f"# HELP {_PREFIX}{metric.name} {help_text}\n# TYPE {_PREFIX}{metric.name} {metric.kind}\n"


def _line(name: str, label_names: Labels, labels: Labels, value: float) -> str:
    return f"{_series(name, label_names, labels)} {_number(value)}\n"


@functools.lru_cache(maxsize=4096)
def _series(name: str, label_names: Labels, labels: Labels) -> str:
    return _template(name, label_names).format(*_escaped(labels))


@functools.lru_cache(maxsize=512)  # bounded, because jobs choose the label names of `run_info`
def _template(name: str, label_names: Labels) -> str:
    """Return the format string of a series, which takes the labels' values in this order and prints them by name."""
    pairs = ",".join(f'{label}="{{{label_names.index(label)}}}"' for label in sorted(label_names))
    return _PREFIX + name + ("{{" + pairs + "}}" if pairs else "")


@functools.cache
def _bounds(edges: range) -> list[str]:
    return [*(repr(EDGES[index]) for index in edges), "+Inf"]


def _escaped(labels: Labels) -> Labels:
    text = "".join(labels)
    if "\\" in text or "\n" in text or '"' in text:
        return tuple(each.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"") for each in labels)
    return labels


def _count(count: int) -> str:
    """A faster `_number` for bucket counts, which are most of a scrape."""
    return f"{count}.0" if count < 1_000_000 else _number(count)


def _number(value: float) -> str:
    """Spell a number as Prometheus's clients do: with an exponent from a million on."""
    text = repr(float(value))
    if value >= 1e6 and "." in text and "e" not in text:
        whole, fraction = text.split(".")
        mantissa = f"{whole[0]}.{whole[1:]}{fraction}".rstrip("0.")
        return f"{mantissa}e+{len(whole) - 1:02}"
    return _NOT_FINITE.get(text, text)
