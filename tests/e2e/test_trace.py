"""--trace, on both back ends."""

import itertools
import json
import re

import pytest

from tiny_model import BATCH, EMBED, MODEL, SEQ, VOCAB, compile_tiny, only_error

HIDDEN = 15


@pytest.fixture(scope="module")
def single(shared_work):
    return compile_tiny(shared_work)


@pytest.fixture(scope="module")
def split(shared_work):
    return compile_tiny(shared_work, "--dp 2 --pp 2 --microbatch 1 --offload optimizer")


@pytest.fixture(scope="module")
def data(shared_work):
    return shared_work.tokens(examples=12, length=SEQ, vocab=VOCAB)


def read(path):
    trace = json.loads(path.read_text())
    return [event for event in trace["traceEvents"] if event["ph"] == "X"], trace["summary"]


def line_of(text):
    return 1 + next(i for i, line in enumerate(MODEL.splitlines()) if text in line)


def test_the_summary_gives_each_kernel_its_line_its_work_and_its_share(work, single, data):
    path = work.new_path("trace", ".json")
    run = single.train(data, "--trace", path, steps=6)
    assert list(run.losses) == list(single.train(data, steps=6).losses)
    spans, summary = read(path)
    assert {span["args"]["step"] for span in spans} == {2, 3, 4}
    rows, roof = summary["rows"], summary["roof"]
    assert sum(row["calls"] for row in rows) == len(spans)
    nanoseconds = pytest.approx(1e3 * sum(span["dur"] for span in spans), abs=len(spans) / 2)
    assert 1e9 * sum(row["seconds"] for row in rows) == nanoseconds

    # Each of three weights is in a product forward and in two backward.
    tokens = BATCH * SEQ
    flops = 3 * 2 * tokens * EMBED * (2 * HIDDEN + VOCAB)
    assert sum(row["flops"] for row in rows) == summary["steps"] * flops
    name, line = f"product {tokens}x{HIDDEN}x{EMBED}", f".dsl:{line_of('let h')}"
    (row,) = (row for row in rows if row["name"] == name and row["line"].endswith(line))
    assert row["bytes"] == row["calls"] * 4 * (tokens * EMBED + EMBED * HIDDEN + tokens * HIDDEN)
    least = max(row["flops"] / roof["flops_32_bit"], row["bytes"] / roof["bytes_per_second"])
    assert row["roofline"] == pytest.approx(least / row["seconds"])
    assert re.search(r"trace of 3 steps.*\n +ms .* roofline .*\n.*%.*%  \w", run.stdout)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_rank_and_stream_is_traced(work, split, data, device):
    path = work.new_path("trace", ".json")
    split.train(data, "--trace", path, steps=6, device=device)
    spans, summary = read(path)
    assert summary["ranks"] == 4
    assert not summary["cut_short"]
    for _, own in itertools.groupby(spans, lambda span: span["pid"]):
        kinds = {span["cat"] for span in own}
        assert kinds == {"kernel", "product", "copy", "collective", "transfer"}
    names = {span["name"] for span in spans}
    assert {"fetch", "store", "reduce-scatter @dp", "all-gather @dp", "send"} <= names
    threads = {span["tid"] for span in spans}
    assert len({span["pid"] for span in spans}) == 4
    assert {1, 2, 3, 4, 5} <= threads
    for thread in threads:  # Perfetto drops a slice that overlaps its neighbour by a nanosecond
        own = [(round(1e3 * s["ts"]), round(1e3 * s["dur"])) for s in spans if s["tid"] == thread]
        assert all(a <= a + length <= b for (a, length), (b, _) in itertools.pairwise(own))


def test_a_long_step_is_cut_short(work):
    model = "dim n = 1\nmodel m {\n input x: [n]\n param w: [n] = 1\n loss l = x * w\n}\n"
    model += "train { batch = 40000 steps = 1 optimizer = sgd() lr = 0.1 }\n"
    trainer = work.compile(work.model(model), "--precision fp32 --microbatch 1")
    path = work.new_path("trace", ".json")
    run = trainer.train(work.tensors({"x": [[1.0]]}), "--trace", path)
    assert len(read(path)[0]) == 1 << 16
    assert "cut short" in run.stdout


def test_a_trace_replaces_nothing_but_a_trace(work, single, data):
    before = data.read_bytes()
    for path, cause in [
        (data, "is not a trace"),
        (work.folder, "is not a trace"),
        (work.folder / "missing" / "trace.json", "No such file"),
    ]:
        message = only_error(single.train(data, "--trace", path, status=1))
        assert str(path) in message
        assert cause in message
    assert data.read_bytes() == before
    path = work.new_path("trace", ".json")
    assert "no step was traced" in single.train(data, "--trace", path, steps=0).stderr
    for steps in (2, 1):
        single.train(data, "--trace", path, steps=steps)
        assert {span["args"]["step"] for span in read(path)[0]} == {steps}
