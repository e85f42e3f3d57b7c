"""Run one process, and record its output and its peak memory."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from cost import MIB

# Engines take their RAM before they start timing, so a slow poll finds the peak.
POLL_SECONDS = 0.25
# A long prompt allocates on the GPU while it runs, and a peak there can be brief.
GPU_POLL_MS = 20
# The whole card, because nvidia-smi does not list processes inside a container.
GPU_QUERY = ["nvidia-smi", "--query-gpu=index,memory.used", "--format=csv,noheader,nounits"]
CGROUPS = Path("/sys/fs/cgroup")


class Failure(Exception):
    """One configuration gave no usable result."""


@dataclass
class Peaks:
    """Bytes, or None where the machine does not tell."""

    # Exact, and counts the pages of a mapped model file.
    rss: int | None = None
    # Polled, and leaves mapped files out: a private copy of the weights shows here.
    anonymous: int | None = None
    # Polled: the rise in memory used on all NVIDIA cards.
    gpu: int | None = None


def gpu_totals(listing: str) -> Iterator[int]:
    """The bytes in use on all the cards, after each line that `GPU_QUERY` printed."""
    latest = {}
    for card, used in re.findall(r"^(\d+), (\d+)\n", listing, re.MULTILINE):
        latest[card] = int(used) * MIB
        yield sum(latest.values())


@contextmanager
def gpu_peak(peaks: Peaks) -> Iterator[None]:
    """Polls the cards meanwhile, and then sets `peaks.gpu`."""
    idle = subprocess.run(GPU_QUERY, capture_output=True, text=True).stdout
    with tempfile.TemporaryFile("w+") as listing:
        with subprocess.Popen([*GPU_QUERY, "-lms", str(GPU_POLL_MS)], stdout=listing) as poller:
            try:
                yield
            finally:
                poller.terminate()
        listing.seek(0)
        if totals := list(gpu_totals(idle + listing.read())):
            peaks.gpu = max(totals) - max(gpu_totals(idle), default=0)


def anonymous_bytes(pid: int) -> int | None:
    try:
        status = Path(f"/proc/{pid}/status").read_text()
        return int(status.split("RssAnon:")[1].split()[0]) * 1024
    except (OSError, IndexError):
        return None


@contextmanager
def ram_limit(limit: int) -> Iterator[None]:
    """Puts this process and its children in a control group (v2) with so many bytes and no swap."""
    original = CGROUPS / Path("/proc/self/cgroup").read_text().split("0::/")[1].strip()
    group = CGROUPS / f"strata-graph-bench-{os.getpid()}"
    (CGROUPS / "cgroup.subtree_control").write_text("+memory")
    group.mkdir()
    try:
        (group / "memory.max").write_text(str(limit))
        if (swap := group / "memory.swap.max").exists():
            swap.write_text("0")
        (group / "cgroup.procs").write_text("0")
        yield
    finally:
        (original / "cgroup.procs").write_text("0")
        group.rmdir()


def drop_pages(path: Path) -> None:
    """Removes a file from the system's cache."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run(command: list[str], timeout: float, on_gpu: bool = False) -> tuple[str, Peaks]:
    """The standard output and peaks of a command that succeeds; otherwise raises `Failure`."""
    peaks, done = Peaks(), threading.Event()
    deadline = time.monotonic() + timeout

    def watch(pid: int) -> None:
        while not done.wait(POLL_SECONDS):
            if time.monotonic() > deadline:
                os.kill(pid, signal.SIGKILL)
            if (anonymous := anonymous_bytes(pid)) is not None:
                peaks.anonymous = max(peaks.anonymous or 0, anonymous)

    with (
        tempfile.TemporaryFile("w+") as out,
        tempfile.TemporaryFile("w+", errors="replace") as err,
        gpu_peak(peaks) if on_gpu and shutil.which("nvidia-smi") else nullcontext(),
    ):
        try:
            child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=out, stderr=err)
        except OSError as error:
            raise Failure(f"{command[0]}: {error.strerror}") from None
        watcher = threading.Thread(target=watch, args=(child.pid,), daemon=True)
        watcher.start()
        # Unlike Popen.wait, this reports the resources of this one child.
        _, status, usage = os.wait4(child.pid, 0)
        timed_out = time.monotonic() > deadline
        done.set()
        watcher.join()
        child.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        err.seek(0)
        if child.returncode != 0:
            cause = f"over {timeout:g} s" if timed_out else f"exit code {child.returncode}"
            last_words = (out.read() + "\n" + err.read()).strip().splitlines()[-6:]
            raise Failure("\n".join([cause, *last_words]))
        peaks.rss = usage.ru_maxrss * 1024
        return out.read(), peaks
