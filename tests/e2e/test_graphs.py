"""Steps replayed as CUDA graphs, on the stand-ins."""

import pytest

from tiny_model import MODEL, SEQ, VOCAB

# Dropout and the schedule depend on the step's number, and each step has other data.
VARYING = (
    MODEL.replace("let h = tanh(", "let h = dropout(tanh(")
    .replace("up, embed))", "up, embed)), 0.25)")
    .replace("batch = 3", "batch = 6")
    .replace("lr = 0.125", "lr = 0.125 lr_schedule = 1 / step")
)
NO_ROOM = "launched one by one: a GPU has no room for the step's graph"


def outcome(run):
    weights = {name: tensor.tobytes() for name, tensor in run.weights.items()}
    return list(run.losses), [line["eval_loss"] for line in run.evaluations], weights


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("--dp 2 --offload optimizer,activations", {"MLC_STANDIN_PRIORITY": "reverse"}),
        ("--dp 2 --pp 2 --schedule 2bw", {"MLC_STANDIN_NCCL": "old"}),
    ],
)
def test_replayed_steps_give_the_bits_of_launched_ones(work, flags, settings):
    """Evaluations and saves come between them. The warning shows that a graph is asked for."""
    trainer = work.compile(work.model(VARYING), f"--precision fp32 --microbatch 1 {flags}")
    data = work.tokens(examples=60, length=SEQ, vocab=VOCAB)
    options = ["--eval-data", work.tokens(4, SEQ, VOCAB), "--eval-every", 6, "--save-every", 4]

    def train(**more):
        return trainer.train(data, *options, steps=10, device="cuda", env=settings | more)

    replayed, crowded = train(), train(MLC_STANDIN_GRAPH_NODES="0")
    assert replayed.stderr == ""
    assert crowded.stderr.count(NO_ROOM) == 1
    assert outcome(replayed) == outcome(crowded)
    for how in ("refused", "spoilt"):  # on odd ranks alone
        failed = train(MLC_STANDIN_CAPTURE=how)
        assert failed.stderr.count("warning: the step was not captured") == 1
        assert outcome(failed) == outcome(replayed)
    assert train(MLC_STANDIN_GRAPH_NODES="0", MLC_CUDA_GRAPH="0").stderr == ""
