"""Runs mlc-tokenize on small chat models, and reads what it writes.

The templates were written for these tests. Each has the habits of a published family.
"""

import json
from itertools import groupby
from pathlib import Path

import transformers
from safetensors.numpy import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from mlc_tokenize import job, options

TOOLS = "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}{% endfor %}"
LAST_USER = (
    "{% set seen = namespace(user=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set seen.user = loop.index %}{% endif %}{% endfor %}"
)


def each(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def prompted(text):
    return "{% if add_generation_prompt %}" + text + "{% endif %}"


def chatml(content, opening=""):
    turn = "<|im_start|>{{ m.role }}\n" + content + CALLS + "<|im_end|>\n"
    return TOOLS + each(turn) + prompted("<|im_start|>assistant\n" + opening)


# Only the turns after the last question keep their reasoning, and those always have some.
REASONING = (
    "{% if m.role != 'assistant' %}{{ m.content }}"
    "{% elif loop.index < seen.user %}{{ m.content.split('</think>')[-1] }}"
    "{% else %}{{ '' if '</think>' in m.content else '<think></think>' }}{{ m.content }}{% endif %}"
)
TEMPLATES = {
    "chatml": chatml("{{ m.content }}"),
    "qwen3": LAST_USER + chatml(REASONING),
    "thinking": LAST_USER + chatml(REASONING, "<think>"),
    "llama3": "{{ bos_token }}"
    + TOOLS
    + each("<|head|>{{ m.role }}<|body|>\n\n{{ m.content | trim }}" + CALLS + "<|eot_id|>")
    + prompted("<|head|>assistant<|body|>\n\n"),
    # No generation prompt. Tools stand before the last question, and so does the system message,
    # but only while no answer follows.
    "mistral": LAST_USER
    + "{{ bos_token }}"
    + each(
        "{% if m.role == 'user' %}{% if loop.index == seen.user %}" + TOOLS + "{% endif %}[INST] "
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }}[/INST]{% elif m.role == 'tool' %}[RESULT]{{ m.content }}[/RESULT]"
        "{% elif m.role == 'assistant' %} {{ m.content }}" + CALLS + "{{ eos_token }}{% endif %}"
    ),
    "gemma": "{{ bos_token }}"
    + each(
        "{% if m.role == 'system' %}{{ raise_exception('no system role here') }}{% endif %}"
        "<start_of_turn>{{ m.role | replace('assistant', 'model') }}\n"
        "{{ m.content | trim }}<end_of_turn>\n"
    )
    + prompted("<start_of_turn>model\n"),
    # The next role's marker ends a turn.
    "glm": TOOLS + each("<|{{ m.role }}|>\n{{ m.content }}" + CALLS) + prompted("<|assistant|>"),
    # The document is closed after the last turn.
    "phi": each("<|{{ m.role }}|>\n{{ m.content }}<|end|>\n")
    + "{{ '<|assistant|>\n' if add_generation_prompt else eos_token }}",
}
SPECIAL = """<s> </s> <|im_start|> <|im_end|> <|head|> <|body|> <|eot_id|> [INST] [/INST] <|end|>
    <start_of_turn> <end_of_turn> <|user|> <|assistant|> <|tool|>"""


def chat_model(folder, template):
    """Its tokens are bytes, so that any text can be read back."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL.split())
    backend.add_tokens(["<think>", "</think>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 256)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def tokenize(command, status=0):
    """In this process, which saves loading the libraries each time."""
    try:
        assert job.run(options.parse(command.split())) == status
    except SystemExit as ending:
        assert ending.code == status


def convert(arguments, status=0):
    """Into out.safetensors, for the folder `model`. Returns the summary."""
    tokenize(f"{arguments} --tokenizer model -o out.safetensors --summary summary.json", status)
    return None if status else json.loads(Path("summary.json").read_text())


def json_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def documents(path="out.safetensors"):
    """The tokens and the targets of each packed record, or of each answer of a preference."""
    data, found = load_file(path), []
    if "segments" not in data:
        sides = (data[name].reshape(-1, data[name].shape[-1]) for name in ("tokens", "targets"))
        return [(a[a >= 0].tolist(), b[a >= 0].tolist()) for a, b in zip(*sides, strict=True)]
    for row, segments in enumerate(data["segments"]):
        assert (data["targets"][row, segments < 0] == -1).all()
        for segment in range(segments.max() + 1):
            own = {name: tensor[row, segments == segment].tolist() for name, tensor in data.items()}
            assert own["positions"] == list(range(len(own["tokens"])))
            found.append((own["tokens"], own["targets"]))
    return found


def marked(tokenizer, path="out.safetensors"):
    """Each document as text up to its last target, with «» around what is trained on."""
    texts = []
    for tokens, targets in documents(path):
        assert all(b in (a, -1) for a, b in zip(tokens[1:], targets, strict=False))
        runs = groupby(zip(tokens, [-1, *targets], strict=False), key=lambda pair: pair[1] >= 0)
        runs = [(trained, [token for token, _ in run]) for trained, run in runs]
        if targets[-1] >= 0:
            runs += [] if runs[-1][0] else [(True, [])]
            runs[-1][1].append(targets[-1])
        parts = (("«{}»" if on else "{}").format(tokenizer.decode(run)) for on, run in runs)
        texts.append("".join(parts))
    return texts


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def turns(*lines):
    """ChatML as `marked` gives it, from lines such as "user Hi" and "assistant «Yes»"."""
    text = "".join("<|im_start|>" + line.replace(" ", "\n", 1) + "<|im_end|>\n" for line in lines)
    return text.replace("»<|im_end|>", "<|im_end|>»")[:-1]
