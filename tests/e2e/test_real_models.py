"""Published models, downloaded by name."""

import json
import os
import shutil

import huggingface_hub
import pytest
import torch
import transformers

from harness import ROOT, run
from pages import TOOLS, code_blocks, run_blocks
from published import imported, next_token_loss

pytestmark = pytest.mark.online

FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_the_loss_on_real_text_is_that_of_transformers(work, name):
    batch, length, text = 2, 96, ROOT / "LICENSE"
    folder, data = (
        huggingface_hub.snapshot_download(name, allow_patterns=FILES),
        work.folder / "t.bin",
    )
    run("mlc-tokenize", "text", text, "--tokenizer", folder, "-o", data, env=TOOLS)
    settings = dict(seq=length, batch=batch, steps=1, optimizer="sgd()")
    trainer = work.compile(imported(work, folder), "--precision fp32", **settings)
    (ours,) = trainer.train(data, "--init", folder).losses

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode(text.read_text())
    examples = torch.tensor(tokens).unfold(0, length + 1, length)[:batch]
    with torch.no_grad():
        theirs = next_token_loss(model, examples[:, :-1], examples[:, 1:]).item()
    print(f"{name}: {ours:.7f} against {theirs:.7f}")
    assert abs(ours - theirs) <= 1e-4


def test_the_tutorial_works_as_written(tmp_path):
    """MLC_TUTORIAL_TEXT names a text to use in place of the docs."""
    if text := os.environ.get("MLC_TUTORIAL_TEXT"):
        shutil.copy(text, tmp_path / "input.txt")
    else:
        pages = [page.read_text() for page in sorted((ROOT / "docs").rglob("*.md"))]
        (tmp_path / "input.txt").write_text("".join(pages) * 3)
    steps = (ROOT / "docs" / "fine-tuning-by-hand.md").read_text().split("## Variants")[0]
    printed = run_blocks(code_blocks(steps), tmp_path)[-1]
    before, after = (
        json.loads((tmp_path / "runs" / name / "metrics.jsonl").read_text().splitlines()[-1])
        for name in ("before", "gpt2")
    )
    print(before, after)
    assert after["eval_loss"] < before["eval_loss"]
    assert abs(float(printed) - after["eval_loss"]) <= 1e-4
