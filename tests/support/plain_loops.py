"""A model and a loader for unedited training loops, and what stepwatch counted in such a loop."""

import textwrap

SET_UP = """
import atexit, copy, functools, pathlib, pickle, time, torch
from torch import nn
from torch.utils.data import DataLoader
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Dropout(0.1), nn.Linear(8, 1)))
loader = DataLoader(torch.randn(48, 8), batch_size=4)

@functools.cache
def start_timer():
    began = time.monotonic()
    atexit.register(lambda: pathlib.Path("elapsed").write_text(str(time.monotonic() - began)))
"""


def elapsed(site):
    """Return the seconds from the script's first `start_timer()` to its exit."""
    return float((site.folder / "elapsed").read_text())


def counts(site, **labels):
    scrape = site.scrape()
    regions = {sample.labels["region"]: sample.value for sample in scrape.all("region_calls_total", **labels)}
    return {"steps": scrape("steps_total", **labels), **{name: calls for name, calls in regions.items() if calls}}


def script(loop):
    return SET_UP + textwrap.dedent(loop)
