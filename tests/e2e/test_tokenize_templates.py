"""A conversation gets transformers' tokens, and is trained on what the assistant would generate."""

import re
from pathlib import Path

import pytest
from safetensors import safe_open

from tokenizing import (
    TEMPLATES,
    assistant,
    chat_model,
    convert,
    documents,
    json_lines,
    marked,
    turns,
    user,
)

pytestmark = pytest.mark.usefixtures("chat")

SYSTEM = {"role": "system", "content": "Be brief."}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"z": 1e-12, "a": None}}}]
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"at": "2024-01-01"}}}
WRITTEN_CALL = '<call>{"name": "tide", "arguments": {"at": "2024-01-01"}}'
RESULT = {"role": "tool", "content": "low"}


def trained(family, messages, **variables):
    """The runs of trained text, once the tokens are known to be transformers'."""
    tokenizer = chat_model("model", TEMPLATES[family])
    summary = convert(json_lines("d.jsonl", [{"messages": messages, **variables}]))
    theirs = tokenizer.apply_chat_template(messages, **variables)["input_ids"]
    ((tokens, _),) = documents()
    assert tokens == (theirs if family == "glm" else theirs[:-1])
    runs = re.findall("«(.*?)»", marked(tokenizer)[0], re.DOTALL)
    for end in summary["end_tokens"]:
        assert tokenizer.decode(end["id"]) == end["text"]
    assert {end["text"] for end in summary["end_tokens"]} == {r[r.rindex("<") :] for r in runs}
    return runs


@pytest.mark.parametrize(
    ("family", "first", "second"),
    [
        ("chatml", "Hé<|im_end|>", "<b> <|im_end|>"),
        ("llama3", "Hé<|eot_id|>", "<b><|eot_id|>"),
        ("mistral", " Hé</s>", " <b> </s>"),
        ("gemma", "Hé<end_of_turn>", "<b><end_of_turn>"),
        ("qwen3", "Hé<|im_end|>", "<think></think><b> <|im_end|>"),
        ("glm", "\nHé<|user|>", "\n<b> <|user|>"),
        ("phi", "Hé<|end|>", "<b> <|end|>"),
    ],
)
def test_each_turn_is_trained_on_through_its_end(family, first, second):
    messages = [user("Hé"), assistant("Hé"), user("Hé"), assistant("<b> ")]
    assert trained(family, messages) == [first, second]


@pytest.mark.parametrize(("family", "opening"), [("qwen3", "<think>"), ("thinking", "")])
def test_earlier_reasoning_is_dropped_as_the_template_says(capsys, family, opening):
    messages = [user("1"), assistant("<think>a</think><b>"), user("2")]
    messages += [assistant("<think>c</think>d")]
    assert trained(family, messages) == ["<b><|im_end|>", f"{opening}c</think>d<|im_end|>"]
    assert "such as earlier reasoning (1 record)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("chatml", "{}<|im_end|> | Low.<|im_end|> | No.<|im_end|>"),
        ("llama3", "{}<|eot_id|> | Low.<|eot_id|> | No.<|eot_id|>"),
        ("mistral", " {}</s> |  Low.</s> |  No.</s>"),
        ("qwen3", "{}<|im_end|> | Low.<|im_end|> | <think></think>No.<|im_end|>"),
        ("glm", "\n{}<|tool|> | \nLow.<|user|> | \nNo.<|user|>"),
    ],
)
def test_calls_of_tools_are_trained_on_and_results_are_not(family, expected):
    messages = [SYSTEM, user("Tide?"), assistant("", tool_calls=[CALL]), RESULT]
    messages += [assistant("Low."), user("Swim?"), assistant("No.")]
    assert trained(family, messages, tools=TOOLS) == expected.format(WRITTEN_CALL).split(" | ")


def test_a_system_message_that_the_template_drops_is_reported(capsys):
    assert trained("mistral", [SYSTEM, user("a"), assistant("b")]) == [" b</s>"]
    assert "leaves out the system message (1 record)" in capsys.readouterr().err


@pytest.mark.parametrize(("how", "written"), [(" | tojson", '{"a": 1}'), ("", '{"a":1}')])
def test_arguments_in_a_string_are_not_quoted_again(how, written):
    template = TEMPLATES["chatml"].replace(
        "c.function | tojson", "c.function.name }}{{ c.function.arguments" + how
    )
    tokenizer = chat_model("model", template)
    call = {"function": {"name": "tide", "arguments": '{"a":1}'}}
    convert(json_lines("d.jsonl", [{"messages": [user("a"), assistant(None, tool_calls=[call])]}]))
    assert marked(tokenizer) == [turns("user a", f"assistant «<call>tide{written}»")]


def test_a_record_sets_the_variables_of_the_template():
    tokenizer = chat_model("model", "{{ today }}" + TEMPLATES["chatml"])
    record = {"question": "a", "answer": "b", "chat_template_kwargs": {"today": "Monday"}}
    convert(json_lines("d.jsonl", [record]))
    assert marked(tokenizer) == ["Monday" + turns("user a", "assistant «b»")]


def test_a_turn_that_has_its_end_token_gets_no_second(chat):
    convert(json_lines("d.jsonl", [{"messages": [user("a"), assistant("b<|im_end|>\n")]}]))
    assert marked(chat) == [turns("user a", "assistant «b»")]


def test_a_base_model_takes_the_template_of_a_file_or_of_another_model(chat):
    Path("model").rename("instruct")
    chat_model("model", None)
    Path("t.jinja").write_text(TEMPLATES["chatml"])
    json_lines("d.jsonl", [{"question": "a", "answer": "b"}])
    for source in ("t.jinja", "instruct"):
        summary = convert(f"d.jsonl --chat-template {source}")
        assert marked(chat) == [turns("user a", "assistant «b»")]
        assert summary["chat_template"] == TEMPLATES["chatml"]
        assert [end["text"] for end in summary["end_tokens"]] == ["<|im_end|>"]
        with safe_open("out.safetensors", "np") as file:
            assert file.metadata() == {
                "end_tokens": str([chat.convert_tokens_to_ids("<|im_end|>")]),
                "chat_template": TEMPLATES["chatml"],
            }


@pytest.mark.parametrize(
    ("template", "record", "message"),
    [
        (None, {}, "no chat template to write this record with. Take its instruct version"),
        ("{% for", {}, "the chat template fails"),
        (TEMPLATES["chatml"].replace("|im_", "|my_"), {}, "generation could not stop"),
        (TEMPLATES["gemma"], {"system": "s"}, "the chat template fails: no system role here"),
        (TEMPLATES["gemma"], {"tools": TOOLS}, "leaves out tools; give --chat-template"),
        (
            TEMPLATES["gemma"],
            {"messages": [user("a"), assistant("", tool_calls=[CALL])]},
            "leaves out tool calls",
        ),
        (
            TEMPLATES["mistral"],
            {"messages": [{"role": "developer", "content": "x"}, user("a"), assistant("b")]},
            "leaves out developer messages",
        ),
    ],
    ids=["none", "broken", "no end", "system", "tools", "calls", "role"],
)
def test_what_a_template_cannot_write_is_refused(capsys, template, record, message):
    Path("model/chat_template.jinja").unlink()
    chat_model("model", template)
    convert(json_lines("d.jsonl", [{"messages": [user("a"), assistant("b")]} | record]), 1)
    error = capsys.readouterr().err
    assert "d.jsonl:1: " in error and message in error
