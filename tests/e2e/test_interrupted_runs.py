"""Whatever stops a run, the same command takes it to the same bits."""

import contextlib
import itertools
import os
import random
import shutil
import signal
import time

import pytest

from harness import BUILD, Run, run
from processes import children, started, wait_for_a_step, wait_until
from saved_runs import checkpoint, command, compiled, outcome, read_manifest, saved, train

FAILING_DISK = BUILD / "tests" / "checkpoints" / "libfailing_disk.so"
ENDLESS = ["--steps", 2000000000, "--save-every", 0]
ONE_RANK, PAIR = "", "--pp 2"
LONG = pytest.mark.long


def family(pid):
    return [pid, *(descendant for child in children(pid) for descendant in family(child))]


def send(number, pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def newest_step(out):
    return max((int(name[5:]) for name in saved(out) if name[5:].isdigit()), default=0)


def failing_disk(out, fault, call):
    log = out.with_name(f"{out.name}.log")
    return log, {
        "LD_PRELOAD": str(FAILING_DISK),
        "DISK_FOLDER": str(out),
        "DISK_FAULT": fault,
        "DISK_CALL": str(call),
        "DISK_LOG": str(log),
    }


def test_data_is_synced_before_the_rename_and_the_old_one_goes_last(work, shared_work):
    out = work.new_path("run")
    train(compiled(shared_work), out, "--steps", 1)
    log, disk = failing_disk(out, "error", 0)
    train(compiled(shared_work), out, "--steps", 2, "--keep", 1, env=disk)
    calls = [line.partition(" ")[::2] for line in log.read_text().splitlines()]
    new, old = (path for call, path in calls if call == "rename")
    published, retired = calls.index(("rename", new)), calls.index(("rename", old))
    written = {path for call, path in calls if call == "write"}
    assert len({path for path in written if path.startswith(new)}) == 3
    for path in {*written, new, "/metrics.jsonl"}:
        before = [call for call, other in calls[:published] if other == path]
        assert before[-1] == "sync", path
    assert old == "/checkpoints/step-000001"
    assert ("sync", "/checkpoints") in calls[published:retired]


@pytest.mark.parametrize(
    ("flags", "device", "fault"),
    [
        *((ONE_RANK, "cpu", fault) for fault in ("error", "full", "kill")),
        *(
            pytest.param("--tp 2 --pp 2 --microbatch 2", "cuda", fault, marks=LONG(seconds=50))
            for fault in ("error", "kill")
        ),
        pytest.param(PAIR, "cpu", "full", marks=LONG(seconds=40)),
    ],
)
def test_each_write_sync_and_rename_of_a_save_may_fail(work, shared_work, flags, device, fault):
    trainer = compiled(shared_work, flags)
    begun, whole = work.new_path("begun"), work.new_path("whole")
    train(trainer, begun, "--steps", 2, device=device)
    train(trainer, whole, device=device)
    spoilt = []
    for call in itertools.count(1):
        out = shutil.copytree(begun, work.new_path("run"))
        log, disk = failing_disk(out, fault, call)
        result = train(
            trainer, out, "--steps", 4, "--keep", 1, device=device, env=disk, status=None
        )
        lines = [line for line in log.read_text().splitlines() if line.startswith("!")]
        if not lines:
            break
        spoilt.append(lines[0].split()[0])
        is_tidying = "step-000002" in lines[0]
        if fault != "kill" and not is_tidying:
            assert result.stderr.count("error: ") == 1, lines[0]
            assert ("No space left" if fault == "full" else "Input/output error") in result.stderr
            assert "step-000002" in saved(out)
            assert fault == "full" or not any("partial" in name for name in saved(out))
        resumed = train(trainer, out, "--keep", 1, device=device)
        assert "resumed from" in resumed.stdout and resumed.stderr == ""
        assert outcome(out, 6) == outcome(whole, 6), lines[0]
        assert saved(out) == ["step-000006"]
    assert set(spoilt) == {"!write", "!sync", "!rename", "!remove"}
    print(len(spoilt), "calls")


def test_a_file_system_that_cannot_sync_takes_saves_and_exports(shared_work, out):
    log, disk = failing_disk(out, "nosync", 0)
    train(compiled(shared_work), out, "--steps", 1, "--export", out / "w.safetensors", env=disk)
    assert "!sync /events.out" in log.read_text()
    assert saved(out) == ["step-000001"] and (out / "w.safetensors").exists()


def test_a_limit_on_file_sizes_fails_the_save(work, shared_work):
    trainer, out = compiled(shared_work), work.new_path("run")
    train(trainer, out, "--steps", 1)
    errors = run("prlimit", "--fsize=2000", *command(trainer, out, "--keep", 1), status=1).stderr
    assert "cannot save step 6" in errors and "state.safetensors: File too large" in errors
    assert saved(out) == ["step-000001"]


def test_a_disk_that_fills_stops_all_ranks_with_one_message(work, shared_work):
    trainer, out = compiled(shared_work, PAIR), work.new_path("run")
    train(trainer, out, "--steps", 2, device="cuda")
    _, disk = failing_disk(out, "full", 8)
    errors = train(trainer, out, "--keep", 1, device="cuda", env=disk, status=1).stderr
    assert errors.count("error: cannot save step 6") == 1 and "No space left" in errors
    assert read_manifest(checkpoint(out, 2))["step"] == 2


@pytest.mark.parametrize(
    ("flags", "device"), [(ONE_RANK, "cpu"), pytest.param(PAIR, "cuda", marks=LONG)]
)
def test_sigkill_at_100_random_moments(work, shared_work, flags, device):
    """With a save after each step, most of the moments fall within one."""
    trainer, out, whole = compiled(shared_work, flags), work.new_path("run"), work.new_path("whole")
    moments = random.Random(0)
    words = command(trainer, out, *ENDLESS, "--save-every", 1, "--keep", 1, device=device)
    for kill in range(100):
        before = newest_step(out)
        with started(words) as process:
            if kill % 5:  # the rest fall on starting and resuming
                wait_for_a_step(process)
            if kill % 5 == 1:  # however slow the disk, the run gets on
                wait_until(lambda before=before: newest_step(out) > before)
            time.sleep(moments.uniform(0, 0.02))
            process.kill()
            assert process.communicate(timeout=120)[1] == ""
            assert process.returncode == -signal.SIGKILL
    last = newest_step(out) + 2
    train(trainer, out, "--steps", last, "--keep", 1, device=device)
    train(trainer, whole, "--steps", last, device=device)
    assert outcome(out, last) == outcome(whole, last)
    assert saved(out) == [checkpoint(out, last).name]


SENDERS = {
    "trainer": lambda pid: send(signal.SIGTERM, [pid]),
    "ctrl-c": lambda pid: os.killpg(pid, signal.SIGINT),
    "hang-up": lambda pid: os.killpg(pid, signal.SIGHUP),
    "last rank": lambda pid: send(signal.SIGTERM, family(pid)[-1:]),
    "every process": lambda pid: send(signal.SIGTERM, family(pid)),
}


@pytest.mark.parametrize(
    ("flags", "device", "target"),
    [
        (ONE_RANK, "cpu", "trainer"),
        (ONE_RANK, "cpu", "ctrl-c"),
        *((PAIR, device, target) for device in ("cpu", "cuda") for target in SENDERS),
    ],
)
def test_a_signal_saves_and_exits(work, shared_work, flags, device, target):
    trainer, out = compiled(shared_work, flags), work.new_path("run")
    export = work.folder / "export.safetensors"
    with started(command(trainer, out, *ENDLESS, "--export", export, device=device)) as process:
        wait_for_a_step(process)
        SENDERS[target](process.pid)
        output, errors = process.communicate(timeout=120)
    assert (process.returncode, errors) == ({"ctrl-c": 130, "hang-up": 129}.get(target, 143), "")
    step = len(Run(out, "", "").metrics)
    assert read_manifest(checkpoint(out, step))["step"] == step
    assert f"goes on from step {step}\n" in output and not export.exists()
    resumed = train(compiled(shared_work), out, "--steps", step + 1)
    assert [line["step"] for line in resumed.metrics] == list(range(1, step + 2))


def test_ctrl_c_saves_when_it_also_ends_the_reader_of_the_output(work, shared_work):
    out = work.new_path("run")
    with started(command(compiled(shared_work), out, *ENDLESS)) as process:
        wait_for_a_step(process)
        process.stdout.close()
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=120) == 130
    assert newest_step(out) == len(Run(out, "", "").metrics)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_ranks_get_time_to_save_until_a_second_ctrl_c(work, shared_work, device):
    out = work.new_path("run")
    with started(command(compiled(shared_work, PAIR), out, *ENDLESS, device=device)) as process:
        wait_for_a_step(process)
        everyone = family(process.pid)
        if device == "cpu":
            send(signal.SIGSTOP, everyone[-1:])
            send(signal.SIGTERM, everyone)
            time.sleep(2.5)  # mpirun, left to itself, would have killed them by now
            send(signal.SIGCONT, everyone[-1:])
        else:
            send(signal.SIGSTOP, everyone[-1:])
            wait_until(lambda: send(signal.SIGINT, [process.pid]) or process.poll() is not None)
        process.communicate(timeout=120)
    assert (process.returncode, len(saved(out))) == ((143, 1) if device == "cpu" else (130, 0))


def test_two_trainers_cannot_write_to_one_run(work, shared_work):
    trainer, out = compiled(shared_work), work.new_path("run")
    with started(command(trainer, out, *ENDLESS)) as first:
        wait_for_a_step(first)
        first.send_signal(signal.SIGSTOP)
        assert "another trainer is writing to" in train(trainer, out, "--fresh", status=1).stderr
        first.terminate()
        first.send_signal(signal.SIGCONT)
        first.communicate(timeout=120)
    steps = [line["step"] for line in Run(out, "", "").metrics]
    assert steps == list(range(1, len(steps) + 1)) and saved(out) == [f"step-{len(steps):06}"]
