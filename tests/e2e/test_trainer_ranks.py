"""How a trainer starts its ranks, what they hold, and how they end."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import ENVIRONMENT, SIMULATE_GPU, Run, run
from processes import children, parents, started, wait_for_a_step, wait_until
from tiny_model import SEQ, VOCAB, compile_tiny, only_error


@pytest.fixture(scope="module")
def pair(shared_work):
    return compile_tiny(shared_work, "--pp 2")


@pytest.fixture
def data(work):
    return work.tokens(7, SEQ, VOCAB)


@contextlib.contextmanager
def training(work, trainer, data, device):
    """A run in its endless middle: the trainer, its ranks, and its folder for temporary files."""
    command = [trainer.folder / "train", "--data", data, "--steps", "2000000000", "--out", "run"]
    command = [SIMULATE_GPU, *command] if device == "cuda" else [*command, "--device", "cpu"]
    metrics = work.folder / "run" / "metrics.jsonl"
    with (
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen(
            command,
            cwd=work.folder,
            env=os.environ | ENVIRONMENT | ({"TMPDIR": scratch} if device == "cpu" else {}),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process,
    ):
        try:
            wait_until(
                lambda: process.poll() is not None or (metrics.exists() and metrics.read_text())
            )
            assert process.poll() is None, process.stderr.read()
            begun = children(process.pid)
            ranks = begun if device == "cuda" else children(begun[0])
            assert len(ranks) == 2
            yield process, ranks, Path(scratch)
        finally:
            process.terminate()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("ending", ["ctrl-c", "rank killed"])
def test_all_ranks_end_together_and_leave_nothing(work, pair, data, device, ending):
    with training(work, pair, data, device) as (process, ranks, scratch):
        if ending == "ctrl-c":
            os.killpg(process.pid, signal.SIGINT)
        else:
            os.kill(ranks[1], signal.SIGKILL)
        _, errors = process.communicate(timeout=120)
        assert process.returncode == (130 if ending == "ctrl-c" else 1)
        assert errors.count("error: ") == (ending != "ctrl-c")
        assert not parents().keys() & ranks
        assert not list(scratch.iterdir())


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_ranks_do_not_outlive_a_killed_trainer(work, pair, data, device):
    with training(work, pair, data, device) as (process, ranks, _):
        process.kill()
        process.communicate(timeout=120)
        wait_until(lambda: not parents().keys() & ranks)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_ranks_on_one_machine_listen_on_loopback_only(work, pair, data, cluster, out, device):
    """On a host with another interface, and from a folder that LD_PRELOAD could not name."""
    folder = shutil.copytree(pair.folder, work.folder / "a b:c")
    command = [folder / "train", "--data", data, "--steps", 2000000000, "--out", out]
    command = [SIMULATE_GPU, *command] if device == "cuda" else [*command, "--device", "cpu"]
    with started(cluster.on("alpha", "env", f"TMPDIR={cluster.scratch}", *command)) as process:
        wait_for_a_step(process)
        sockets = cluster.shell("alpha", "ss --no-header --listening --tcp --udp --numeric")
    addresses = {line.split()[4].rpartition(":")[0] for line in sockets.splitlines()}
    assert addresses <= {"127.0.0.1", "[::1]"} and (addresses or device == "cuda")


def guarded_sizes(pid):
    """The sizes of the mappings that begin on a huge page, between inaccessible pages."""
    maps = Path(f"/proc/{pid}/maps").read_text()
    guarded = re.findall(r"-(\w+) ---p .*\n\1-(\w+) rw-p \S+ 00:00 0 *\n(?=\2-\w+ ---p )", maps)
    ranges = [(int(start, 16), int(end, 16)) for start, end in guarded]
    return [end - start for start, end in ranges if start % (2 << 20) == 0]


def test_the_running_arena_is_the_planned_peak(work, pair, data):
    peak, page = pair.plan["memory"]["peak"], os.sysconf("SC_PAGE_SIZE")
    with training(work, pair, data, "cpu") as (_, ranks, _):
        assert -(-peak // page) * page in guarded_sizes(ranks[0]) + guarded_sizes(ranks[1])
    first_line = run(pair.folder / "train", "--steps", 0, cwd=work.folder).stdout.splitlines()[0]
    assert first_line.endswith(f"2 ranks, arena {peak} bytes")


def test_paths_are_never_read_as_options_or_by_a_shell(work, pair, data):
    moved = shutil.copytree(pair.folder, work.folder / "a b;$(c) 'd")
    shutil.copy(data, work.folder / "$(e).safetensors")
    run(moved / "train", "--data", "$(e).safetensors", "--out", ":", cwd=work.folder)
    assert len(Run(work.folder / ":", "", "").metrics) == 4


def test_what_is_missing_is_named(work, pair, data):
    pair.train(data, steps=0)  # fills the cache, so that only mpirun is looked for
    assert "mpirun cannot be run" in only_error(pair.train(data, env={"PATH": ""}, status=1))
    nothing = {"PATH": "", "MLC_CACHE_DIR": str(work.new_path("cache"))}
    assert "cc cannot be run" in only_error(pair.train(data, env=nothing, status=1))


def test_another_mpirun_is_suspected(work, pair, data):
    """MPICH's refuses Open MPI's options, with a status that is no signal's."""
    mpirun = work.folder / "mpirun"
    mpirun.write_text("#!/bin/sh\nexit 255\n")
    mpirun.chmod(0o755)
    env = {"PATH": f"{work.folder}:{os.environ['PATH']}"}
    assert "must be Open MPI's" in only_error(pair.train(data, env=env, status=1))


def test_one_rank_needs_no_mpi(work, data):
    alone = compile_tiny(work)
    (alone.folder / "lib" / "libmlc_mpi.so").unlink()
    assert len(alone.train(data).metrics) == 4
    (alone.folder / "lib" / "libmlc_cpu.so").unlink()
    assert "libmlc_cpu.so is missing" in only_error(alone.train(data, status=1))
