"""`mlc import`: the models that it prints compute what transformers does."""

import json

import pytest
import torch

from harness import EXAMPLES, assert_close, assert_tensors_close, mlc
from parity import TOLERANCE
from prose import prose
from published import (
    BATCH,
    FAMILIES,
    GRADIENTS,
    LENGTH,
    LLAMA3_ROPE,
    VOCAB,
    gradients_of,
    imported,
    load_examples,
    next_token_loss,
    random_model,
    saved,
)

UNUSUAL_GPT2 = dict(
    scale_attn_weights=False,
    scale_attn_by_inverse_layer_idx=True,
    tie_word_embeddings=False,
    activation_function="relu",
    n_inner=10,
    attn_pdrop=0,
    embd_pdrop=0,
    resid_pdrop=0,
)


def assert_gradients_match(work, model, **defines):
    folder, data = saved(work, model), work.tokens(BATCH, LENGTH, VOCAB)
    source = imported(work, folder, GRADIENTS)
    trainer = work.compile(source, "--precision fp32", seq=LENGTH, **defines)
    ours = trainer.train(data, "--init", folder)
    loss = next_token_loss(model.double(), **load_examples(data))
    loss.backward()
    assert_close(ours.losses, [loss.item()], TOLERANCE, "loss")
    assert_tensors_close(ours.weights, gradients_of(model), TOLERANCE, "gradient of")


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_has_the_gradients_of_transformers(work, family):
    # A rate that drops nothing, and takes the path that stores the scores.
    defines = {"p_attention": 1e-12} if family == "qwen2" else {}
    assert_gradients_match(work, random_model(family), **defines)


def test_gpt2_with_unusual_settings_has_them_too(work):
    assert_gradients_match(work, random_model("gpt2", **UNUSUAL_GPT2))


def import_config(work, config, **how):
    folder = work.new_path("published")
    folder.mkdir()
    (folder / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    return mlc("import", folder, **how)


@pytest.mark.sanitized
def test_the_examples_base_is_the_import_of_smollm2(work):
    config = dict(
        model_type="llama",
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=8192,
        initializer_range=1 / 24,
        rms_norm_eps=1e-5,
        rope_scaling=None,
        rope_theta=100000,
        pad_token_id=2,
        tie_word_embeddings=True,
        vocab_size=49152,
    )
    assert import_config(work, config).stdout == (EXAMPLES / "fine-tuning/base.dsl").read_text()


@pytest.mark.sanitized
def test_older_configs_give_the_same_rotary_positions(work):
    scaling = dict(LLAMA3_ROPE)
    older = dict(rope_theta=scaling.pop("rope_theta"), rope_scaling=scaling)
    scaling["type"] = scaling.pop("rope_type")
    texts = [
        import_config(work, dict(model_type="llama") | settings).stdout
        for settings in (older, dict(rope_parameters=LLAMA3_ROPE), {})
    ]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.sanitized
def test_qwen_has_no_window_unless_it_uses_it(work):
    config = dict(model_type="qwen2", sliding_window=77, max_window_layers=0)
    assert "sliding_window" not in import_config(work, config).stdout
    assert "window = 77" in import_config(work, config | dict(use_sliding_window=True)).stdout


@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("settings", "key"),
    [
        (dict(model_type="gemma2"), "model_type"),
        (dict(model_type=None), "model_type"),
        (dict(architectures=["LlamaForSequenceClassification"]), "architectures"),
        (dict(quantization_config={"bits": 4}), "quantization_config"),
        (dict(auto_map={"AutoModel": "own.Model"}), "auto_map"),
        (dict(hidden_act="mish"), "hidden_act"),
        (dict(hidden_size="64"), "hidden_size"),
        (dict(num_hidden_layers=0), "num_hidden_layers"),
        (dict(num_key_value_heads=5), "num_key_value_heads"),
        (dict(head_dim=7), "head_dim"),
        (dict(pad_token_id=32000), "pad_token_id"),
        (dict(partial_rotary_factor=0.5), "partial_rotary_factor"),
        (dict(rope_scaling={"type": "yarn", "factor": 4}), "rope_scaling.type"),
        (dict(rope_parameters={"rope_type": "dynamic"}), "rope_parameters.rope_type"),
        (dict(rope_scaling={"rope_type": "llama3"}), "rope_scaling.factor"),
        (dict(model_type="qwen3", layer_types=["linear_attention"] * 32), "layer_types.0"),
        (dict(model_type="gpt2", add_cross_attention=True), "add_cross_attention"),
        (dict(model_type="gpt2", n_head=5), "n_head"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(work, settings, key):
    result = import_config(work, dict(model_type="llama") | settings, status=1)
    assert f"config.json: '{key}' is" in result.stderr
    assert result.stdout == ""


@pytest.mark.sanitized
def test_a_folder_without_a_config_is_refused(work):
    assert "config.json: No such file" in mlc("import", work.folder, status=1).stderr
    assert "config.json:1:" in import_config(work, '{"model_type": "lla', status=1).stderr
    assert "not hold a JSON object" in import_config(work, "[]", status=1).stderr


def test_a_hundred_steps_in_bf16_stay_within_a_hundredth_of_autocast(work):
    steps, batch, length, lr = 100, 8, 32, 2e-3
    sizes = dict(vocab_size=256, n_embd=32, n_head=2, n_positions=length)
    model, text = random_model("gpt2", **sizes), work.folder / "text.txt"
    text.write_text(prose(6000))
    folder = saved(work, model)
    settings = dict(batch=batch, steps=steps, lr=lr, lr_schedule=1, clip=1)
    trainer = work.compile(imported(work, folder), optimizer="adamw(weight_decay=0)", **settings)
    ours = trainer.train(text, "--init", folder).losses

    examples = torch.tensor(list(text.read_bytes())).unfold(0, length + 1, length)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=0)
    for step in range(steps):
        rows = examples[torch.arange(step * batch, (step + 1) * batch) % len(examples)]
        with torch.autocast("cpu", torch.bfloat16):
            loss = next_token_loss(model, rows[:, :-1], rows[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        assert_close(ours[step], loss.item(), 0.01, f"loss of step {step + 1}")
    assert ours[-1] < 0.7 * ours[0]
