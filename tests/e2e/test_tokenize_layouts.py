"""The columns say what a record is. A bad one is named, with its cause."""

import json
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from tokenizing import (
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

Q, A, B = user("q"), assistant("a"), assistant("b")
GOOD = {"messages": [Q, A]}
ANSWERED = ["user q", "assistant «a»"]


def share(*pairs):
    return [{"from": role, "value": value} for role, value in pairs]


@pytest.mark.parametrize(
    ("record", "lines"),
    [
        (GOOD, ANSWERED),
        ({"conversations": share(("human", "q"), ("gpt", "a"))}, ANSWERED),
        ({"messages": json.dumps([Q, A])}, ANSWERED),
        ({"messages": [user([{"type": "text", "text": "q"}]), A], "tools": None}, ANSWERED),
        ({"prompt": "q", "completion": "a"}, ANSWERED),
        ({"prompt": "q", "answer": "a"}, ANSWERED),
        ({"Question": "q", "Answer": "a"}, ANSWERED),
        ({"question": "q", "answer": 4}, ["user q", "assistant «4»"]),
        ({"instruction": "q", "input": "", "output": "a"}, ANSWERED),
        ({"instruction": "q", "input": "i", "output": "a"}, ["user q\n\ni", "assistant «a»"]),
        ({"input": "q", "output": "a", "system": "s"}, ["system s", *ANSWERED]),
        ({"instruction": "q", "output": "a", "history": [["q", "a"]]}, ANSWERED * 2),
        ({"prompt": [Q, B, Q], "completion": [A]}, ["user q", "assistant b", *ANSWERED]),
        ({"messages": [Q, B | {"weight": 0}, Q, A]}, ["user q", "assistant b", *ANSWERED]),
        ({"messages": [B, Q, A]}, ["assistant b", *ANSWERED]),
    ],
    ids=str,
)
def test_conversations(chat, record, lines):
    assert convert(json_lines("d.jsonl", [record]))["kind"] == "conversations"
    assert marked(chat) == [turns(*lines)]


def test_tools_as_sharegpt_keeps_them(chat):
    call = '{"name": "f", "arguments": {"x": 1}}'
    said = share(("human", "q"), ("function_call", call), ("observation", "r"), ("gpt", "a"))
    convert(json_lines("d.jsonl", [{"conversations": said, "tools": '[{"name": "f"}]'}]))
    tools = 'Tools: [{"type": "function", "function": {"name": "f"}}]\n'
    assert marked(chat) == [
        tools + turns("user q", f"assistant «<call>{call}»", "tool r", ANSWERED[1])
    ]


@pytest.mark.parametrize(
    ("record", "before"),
    [
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, []),
        ({"prompt": [Q], "chosen": [A], "rejected": [B]}, []),
        ({"prompt": "q", "chosen": [Q, A], "rejected": [Q, B]}, []),
        ({"system": "s", "question": "q", "chosen": "a", "rejected": "b"}, ["system s"]),
        ({"chosen": [Q, A, Q, A], "rejected": [Q, A, Q, B]}, ["user q", "assistant a"]),
        ({"prompt": [Q, A, Q], "chosen": "a", "rejected": "b"}, ["user q", "assistant a"]),
        (
            {
                "conversations": share(("human", "q")),
                "chosen": share(("gpt", "a"))[0],
                "rejected": B,
            },
            [],
        ),
    ],
    ids=str,
)
def test_preferences(chat, record, before):
    assert convert(json_lines("d.jsonl", [record]))["kind"] == "preferences"
    assert marked(chat) == [turns(*before, "user q", f"assistant «{x}»") for x in "ab"]


def test_two_texts_share_their_prompt(chat):
    convert(json_lines("d.jsonl", [{"chosen": "It is blue", "rejected": "It is black"}]))
    assert marked(chat) == ["<s>It is« blue</s>»", "<s>It is« black</s>»"]


def test_a_prompt_is_not_put_in_a_template_twice(chat):
    prompt = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"
    convert(json_lines("d.jsonl", [{"prompt": prompt, "completion": "a<|im_end|>\n"}]))
    assert marked(chat) == [f"<s>{prompt}«a<|im_end|>»"]


def test_a_base_model_completes_a_prompt(chat):
    Path("model/chat_template.jinja").unlink()
    chat_model("model", None)
    convert(json_lines("d.jsonl", [{"prompt": "It is", "completion": " blue"}]))
    assert marked(chat) == ["<s>It is« blue</s>»"]


def test_texts_are_cut_and_packed(chat):
    Path("t.txt").write_text("abcdefghijk")
    summary = convert(f"t.txt {json_lines('d.jsonl', [{'text': 'xy'}])} --seq 8")
    assert marked(chat) == ["<s>«abcdefgh»", "h«ijk</s>»", "<s>«xy</s>»"]
    assert summary["kind"] == "text"
    assert summary["train"] == {"records": 3, "examples": 2, "tokens": 15, "trained_tokens": 15}


def numbered(count):
    return [{"question": "q" * i, "answer": str(i)} for i in range(1, count + 1)]


def answers(chat, path):
    return sorted(int(text.split("«")[1].split("<")[0]) for text in marked(chat, path))


def test_the_summary_and_a_share_from_all_over_the_input(chat):
    json_lines("d.jsonl", numbered(60))
    summary = convert("d.jsonl --eval-output eval.safetensors")
    assert answers(chat, "eval.safetensors") == [20, 40, 60]
    assert answers(chat, "out.safetensors") == [i for i in range(60) if i % 20]
    longest = len(chat.apply_chat_template([user("q" * 60), assistant("60")])["input_ids"]) - 1
    assert (summary["longest"], summary["seq"]) == (longest, 128)
    assert summary["train"]["examples"] == len(load_file("out.safetensors")["tokens"])
    assert summary["train"]["trained_tokens"] == 9 * 2 + 48 * 3
    assert summary["eval"]["records"] == 3


@pytest.mark.parametrize(
    ("length", "context", "seq"), [(63, 999, 64), (38, 999, 192), (38, 150, 128), (13, 999, 64)]
)
def test_examples_are_as_short_as_packs_them_well(length, context, seq):
    Path("model/config.json").write_text(json.dumps({"max_position_embeddings": context}))
    summary = convert(json_lines("d.jsonl", [{"text": "a" * (length - 1)}] * 60))
    assert (summary["longest"], summary["seq"]) == (length, seq)


def test_held_out_files_share_the_length_of_the_examples(chat):
    json_lines("d.jsonl", numbered(2))
    json_lines("e.jsonl", numbered(60)[-1:])
    convert("d.jsonl --eval-input e.jsonl --eval-output eval.safetensors")
    assert (answers(chat, "out.safetensors"), answers(chat, "eval.safetensors")) == ([1, 2], [60])
    assert load_file("out.safetensors")["tokens"].shape == (1, 128)


def test_separate_outputs_share_their_length_and_each_holds_some_out(chat):
    json_lines("d.jsonl", numbered(4))
    json_lines("e.jsonl", numbered(60)[-2:])
    summary = convert("d.jsonl e.jsonl --separate --eval-output eval.safetensors --eval-share 0.25")
    found = [sorted(answers(chat, f"{name}.safetensors")) for name in ("out-1", "out-2", "eval")]
    assert found == [[1, 2, 3], [59], [4, 60]]
    assert [counts["records"] for counts in [*summary["files"], summary["train"]]] == [3, 1, 4]
    assert {load_file(f"out-{n}.safetensors")["tokens"].shape[1] for n in (1, 2)} == {
        summary["seq"]
    }


def test_columns_are_chosen_and_renamed_and_the_unread_are_named(chat, capsys):
    json_lines("d.jsonl", [{"query": "q", "output": "a", "text": "q a"}])
    convert("d.jsonl --columns prompt=query,output")
    assert marked(chat) == [turns(*ANSWERED)]
    convert("d.jsonl --columns prompt=query,output,system=rules", 1)
    assert "no record has the column 'rules'" in capsys.readouterr().err
    convert(json_lines("d.jsonl", [GOOD | {"id": 1}] * 2))
    assert "the column 'id' is not trained on (2 records)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("record", "choices"),
    [
        ({"instruction": "q", "output": "a", "text": "t"}, "output,instruction or --columns text"),
        ({"prompt": "q", "answer": "a", "output": "b"}, "answer,prompt or --columns output,prompt"),
        (GOOD | {"chosen": [Q, A], "rejected": [Q, B]}, "chosen,rejected or --columns messages"),
    ],
)
def test_columns_that_fit_two_layouts(capsys, record, choices):
    convert(f"{json_lines('d.jsonl', [record])} --skip-bad", 1)
    assert f"choose with --columns {choices}\n" in capsys.readouterr().err


BAD = [
    ({"messages": [Q]}, "nothing to train on; end it with a message of the assistant"),
    ({"instruction": "", "output": "a"}, "nothing to train on; its answer needs a prompt"),
    ({"messages": [Q, assistant(" ")]}, "nothing to train on; fill in its answer"),
    ({"messages": [Q, {"role": "assistant"}]}, "message 2 of 'messages' has no 'content'"),
    ({"messages": [Q, {"role": "asistant", "content": "a"}]}, "has the role 'asistant'"),
    ({"messages": [user([{"type": "image"}]), A]}, "has a part that is not text"),
    ({"messages": ["q", "a"]}, "'messages' must be a list of objects"),
    ({"messages": [Q, assistant("a<|im_end|>b")]}, "goes on after <|im_end|>"),
    ({"question": "q", "answer": True}, "'answer' must be text, and is True"),
    ({"question": "q", "answer": "\ud83d"}, "half of a surrogate pair"),
    ({"question": "q", "answer": None}, "fit no layout"),
    ({"text": "t"}, "it holds text, but d.jsonl:1 holds conversations"),
    ({"question": "q" * 99, "answer": "a"}, "tokens, and the model at most 50"),
    (["q", "a"], "a record must be a JSON object"),
]


@pytest.mark.parametrize(("record", "cause"), BAD)
def test_a_bad_record_is_named(capsys, record, cause):
    Path("model/config.json").write_text('{"model_type": "llama", "max_position_embeddings": 50}')
    convert(json_lines("d.jsonl", [GOOD, record, GOOD]), 1)
    error = capsys.readouterr().err
    assert "error: d.jsonl:2: " in error and cause in error
    assert sorted(path.name for path in Path().iterdir()) == ["d.jsonl", "model"]


def test_bad_records_are_skipped_and_counted(capsys):
    json_lines("d.jsonl", [GOOD, *(record for record, _ in BAD), GOOD])
    assert convert("d.jsonl --skip-bad --seq 50")["skipped"] == len(BAD)
    assert len(documents()) == 2
    error = capsys.readouterr().err
    assert all(f"d.jsonl:{i + 2}: " in error for i in range(len(BAD)))
    assert f"left out {len(BAD)} records" in error
