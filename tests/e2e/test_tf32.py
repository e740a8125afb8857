"""--precision tf32 rounds the operands of a GPU's products, and nothing else."""

import numpy as np

from harness import assert_close
from tiny_model import MODEL, SEQ, VOCAB


def test_only_a_gpu_rounds_and_only_when_told_to(work):
    model, data = work.model(MODEL), work.tokens(examples=9, length=SEQ, vocab=VOCAB)
    fp32, tf32 = (work.compile(model, f"--precision {name}") for name in ("fp32", "tf32"))
    exact = fp32.train(data, steps=3)
    assert tf32.train(data, steps=3).export.read_bytes() == exact.export.read_bytes()
    assert_close(fp32.train(data, steps=3, device="cuda").losses, exact.losses, 1e-6)

    rounded = tf32.train(data, steps=3, device="cuda")
    assert rounded.stderr == ""  # its trials allow for the rounding
    assert 1e-6 < np.max(np.abs(rounded.losses / exact.losses - 1)) < 2**-10


def test_the_prediction_knows_of_it(work):
    plans = [
        work.compile("gpt2", f"--precision {name} --microbatch 8", layers=1, batch=8).plan
        for name in ("bf16", "tf32", "fp32")
    ]
    bf16, tf32, fp32 = (plan["step_seconds"] for plan in plans)
    assert 1.5 * bf16 < tf32 < fp32 / 2
    assert plans[1]["memory"] == plans[2]["memory"]
