"""Runs a trainer a few steps at a time, and holds it still in between.

A shared machine's speed drifts within seconds, so only neighbouring steps can be compared. In the
end the trainer is stopped from outside, and so never saves.
"""

import contextlib
import json
import os
import re
import resource
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

POLL_SECONDS = 0.02
GRACE_SECONDS = 5


class BenchError(Exception):
    """Ends the benchmark with this message."""


@dataclass
class Record:
    """All that was measured of one trainer."""

    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)  # of each step, without its pauses
    ratios: list[float] = field(default_factory=list)  # of a peer's time to mlc's
    first_step_ended: float = 0  # seconds from the source
    peak_bytes: int = 0  # of the fullest process, or of its GPU
    total_bytes: int = 0  # the peaks of all its processes
    is_cold: bool = True  # no compiled code was cached
    note: str = ""


def run(command: Sequence[object], environment: Mapping[str, str], limit: float) -> str:
    words = [str(word) for word in command]
    try:
        result = subprocess.run(
            words, env=os.environ | dict(environment), capture_output=True, text=True, timeout=limit
        )
    except subprocess.TimeoutExpired:
        raise BenchError(f"{' '.join(words)} took over {limit:g} s; raise --limit") from None
    if result.returncode:
        raise BenchError(f"{' '.join(words)} failed\n{result.stderr}")
    return result.stdout


def family_of(pid: int) -> list[int]:
    children: list[str] = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            children += path.read_text().split()
    return [pid] + [member for child in children for member in family_of(int(child))]


def peak_resident_bytes(pid: int) -> int:
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) * 1024
    return 0


def send(pids: Sequence[int], number: signal.Signals) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is not None:
        return
    family = family_of(process.pid)
    with contextlib.suppress(ProcessLookupError):
        resource.prlimit(process.pid, resource.RLIMIT_CORE, (0, 0))
    process.send_signal(signal.SIGQUIT)  # SIGTERM would make mlc's trainer save first
    send(family, signal.SIGCONT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)
    send(family, signal.SIGKILL)  # a compiler may still be at work
    process.wait()


def read_log(out: Path) -> list[dict[str, float]]:
    path = out / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def read_steps(out: Path) -> list[dict[str, float]]:
    return [row for row in read_log(out) if "eval_loss" not in row]


class Trainer:
    """Processes that run together, and log their steps to out/metrics.jsonl."""

    def __init__(self, processes: list[subprocess.Popen[bytes]], out: Path, limit: float) -> None:
        self.processes, self.out, self.limit = processes, out, limit
        self.record = Record()
        self.began = time.perf_counter()
        self.paused_at: float | None = None

    def family(self) -> list[int]:
        return [pid for process in self.processes for pid in family_of(process.pid)]

    def read(self, pause: float = 0) -> None:
        """The first new step may have the pause in it."""
        record = self.record
        for row in read_steps(self.out)[len(record.seconds) :]:
            record.losses.append(row["loss"])
            record.seconds.append(row["seconds"] - (pause if row["seconds"] > pause else 0))
            record.first_step_ended = record.first_step_ended or time.perf_counter() - self.began
            pause = 0

    def advance(self, steps: int) -> list[float]:
        """The seconds of at least so many more steps, or nothing if the time ran out."""
        self.read()
        first, resumed = len(self.record.seconds), time.perf_counter()
        pause = 0 if self.paused_at is None else resumed - self.paused_at
        send(self.family(), signal.SIGCONT)
        while len(self.record.seconds) < first + steps:
            if stopped := [process for process in self.processes if process.poll() is not None]:
                output = (self.out / "output").read_text(errors="replace")
                raise BenchError(f"{stopped[0].args!r} stopped\n{output}")
            if time.perf_counter() - resumed > self.limit:
                break
            time.sleep(POLL_SECONDS)
            self.read(pause if len(self.record.seconds) == first else 0)
        family = self.family()
        send(family, signal.SIGSTOP)
        self.paused_at = time.perf_counter()
        peaks = list(map(peak_resident_bytes, family))
        self.record.peak_bytes, self.record.total_bytes = max(peaks), sum(peaks)
        taken = self.record.seconds[first:]
        return taken if len(taken) >= steps else []


@contextlib.contextmanager
def start(
    commands: Sequence[Sequence[object]], environment: Mapping[str, str], out: Path, limit: float
) -> Iterator[Trainer]:
    with (out / "output").open("wb") as output, contextlib.ExitStack() as running:
        processes = []
        for command in commands:
            words, variables = [str(word) for word in command], os.environ | dict(environment)
            processes.append(subprocess.Popen(words, env=variables, stdout=output, stderr=output))
            running.callback(end, processes[-1])
        yield Trainer(processes, out, limit)
