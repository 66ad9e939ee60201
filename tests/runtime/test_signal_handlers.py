"""`start()` and `stop()` read segments and runtime files on the job's main thread, where its signal handlers run."""

import signal

import pytest

from stepwatch.runtime import daemon_info, discovery_status, mailbox
from stepwatch.segment.reader import read_folder

from support.segments import WrittenRank

# A call, a function that it uses, and a type of error that it normally catches from that function.
CASES = {
    "listing segments": (read_folder, "os.listdir", TimeoutError),
    "reading a segment": (read_folder, "os.pread", TimeoutError),
    "a vanished segment": (read_folder, "os.pread", FileNotFoundError),
    "decoding a snapshot": (read_folder, "json.loads", ValueError),
    "heartbeat": (daemon_info.heartbeat, "pathlib.Path.lstat", TimeoutError),
    "polling a mailbox": (lambda folder: mailbox.Mailbox(folder / "1.segment").has_unread(), "os.access", TimeoutError),
    "reading a mailbox": (lambda folder: mailbox.Mailbox(folder / "1.segment").collect(), "os.open", TimeoutError),
    "parsing an address": (lambda folder: discovery_status.is_loopback("::1"), "ipaddress.ip_address", ValueError),
}


@pytest.mark.parametrize(("call", "interrupted", "kind"), CASES.values(), ids=CASES)
def test_what_a_signal_handler_raises_reaches_the_job(tmp_path, monkeypatch, call, interrupted, kind):
    def handler(number, frame):
        raise kind("the job's own")

    WrittenRank(tmp_path).die()
    previous = signal.signal(signal.SIGUSR2, handler)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(interrupted, lambda *arguments: signal.raise_signal(signal.SIGUSR2))
            with pytest.raises(kind, match="the job's own"):
                call(tmp_path)
    finally:
        signal.signal(signal.SIGUSR2, previous)
