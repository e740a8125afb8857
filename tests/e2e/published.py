"""Tiny random models in Hugging Face folders, and what transformers computes for them."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from harness import EXAMPLES, Run, Trainer, assert_close, mlc, run
from parity import TOLERANCE
from tiny_model import only_error

torch.set_num_threads(1)  # tests run side by side, and idle threads would spin

VOCAB, LENGTH, BATCH = 13, 8, 3

SIZES = dict(
    hidden_size=12,
    intermediate_size=10,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=6,
)
# Of the three frequencies, one is kept, one blended and one stretched.
LLAMA3_ROPE = dict(
    rope_type="llama3",
    rope_theta=100.0,
    factor=8.0,
    low_freq_factor=0.5,
    high_freq_factor=2.0,
    original_max_position_embeddings=24,
)
# Between them, they take every branch of the templates.
FAMILIES = {
    "gpt2": dict(n_embd=12, n_layer=2, n_head=3, n_positions=LENGTH + 1),
    "llama": SIZES
    | dict(rope_parameters=LLAMA3_ROPE, attention_bias=True, mlp_bias=True, pad_token_id=2),
    "mistral": SIZES
    | dict(sliding_window=3, rope_parameters=dict(rope_type="linear", rope_theta=50.0, factor=2.0)),
    "qwen2": SIZES
    | dict(use_sliding_window=True, sliding_window=4, max_window_layers=1, attention_dropout=0.1),
    "qwen3": SIZES | dict(tie_word_embeddings=True, hidden_act="gelu", rms_norm_eps=1e-3),
}

# One step leaves the gradient in place of each trained weight, for --export to show.
GRADIENTS = f"""
fn gradient(w, g) {{ return g }}
train {{ batch = {BATCH} steps = 1 optimizer = gradient() clip = 0 }}
"""


def shake(parameters, seed):
    """Leaves no bias at 0 and no gain at 1, and no gradient too small to matter."""
    random = torch.Generator().manual_seed(seed)
    for parameter in parameters:
        parameter.data += 0.2 * torch.randn(parameter.shape, generator=random)


def random_model(family, **settings):
    settings = dict(vocab_size=VOCAB, bos_token_id=0, eos_token_id=0) | FAMILIES[family] | settings
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    shake(model.parameters(), seed=0)
    return model


def saved(work, model):
    folder = work.new_path("published")
    model.save_pretrained(folder)
    return folder


def imported(work, folder, text="", examples=(), options=""):
    """A model file: `text`, on top of the folder's import and those of examples/fine-tuning."""
    project = shutil.copytree(EXAMPLES / "fine-tuning", work.new_path("project"))
    (project / "base.dsl").write_text(mlc("import", folder, *options.split()).stdout)
    imports = "".join(f'import "{name}.dsl"\n' for name in examples or ["base"])
    (project / "model.dsl").write_text(imports + text)
    return project / "model.dsl"


def load_examples(path):
    return {name: tensor.long() for name, tensor in load_file(path).items()}


def next_token_loss(model, tokens, targets, reduction="mean"):
    logits = model(input_ids=tokens).logits.flatten(0, 1)
    return torch.nn.functional.cross_entropy(
        logits, targets.flatten(), ignore_index=-1, reduction=reduction
    )


def gradients_of(model):
    return {
        name.removeprefix("transformer."): parameter.grad.numpy()
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def load_model(folder):
    """With transformers, which must find each tensor that it needs, and no other."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager"
    )
    assert not any(report.values()), report
    return model


def edit_json(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@dataclass
class Tuning:
    """A published model, a float32 trainer for it, and one batch to train and evaluate on."""

    base: Path
    trainer: Trainer
    data: Path

    @classmethod
    def of(cls, work, model, options="", text="", flags="", examples=(), **defines):
        """`options` are for `mlc import`, and `text` comes after an import of what that prints."""
        base = saved(work, model)
        source = imported(work, base, text, examples, options)
        defines = dict(seq=LENGTH, batch=BATCH, steps=3, lr=0.02, lr_schedule=1) | defines
        trainer = work.compile(source, f"--precision fp32 {flags}", **defines)
        return cls(base, trainer, work.tokens(BATCH, LENGTH, defines.get("vocab", VOCAB)))

    def start(self, *options, out=None, status=0):
        out = out or self.trainer.work.new_path("run")
        command = [self.trainer.folder / "train", "--device", "cpu", "--out", out, *options]
        result = run(*command, status=status)
        return Run(out, result.stdout, result.stderr)

    def train(self, *options, **how):
        """From the published weights."""
        data = ["--data", self.data, "--eval-data", self.data]
        return self.start(*data, "--init", self.base, *options, **how)

    def evaluate(self, *options):
        printed = self.start("--eval-data", self.data, "--steps", 0, *options)
        return printed.evaluations[-1]["eval_loss"]

    def refusal(self, *options):
        """The message of a run that ends before its first line."""
        result = self.start("--data", self.data, *options, status=1)
        assert result.stdout == ""
        return only_error(result)

    def loss_of(self, model):
        with torch.no_grad():
            return next_token_loss(model.double().eval(), **load_examples(self.data)).item()

    def assert_loss(self, model, loss):
        """`loss` may be a run, for its last held-out loss."""
        loss = loss.evaluations[-1]["eval_loss"] if isinstance(loss, Run) else loss
        assert_close(loss, self.loss_of(model), TOLERANCE, "loss")
