"""mlc-tokenize gives the tokens that its tokenizer gives, in the files that a trainer reads."""

import json
import os

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from mlc_tokenize.files import read_pieces
from prose import prose
from tokenizing import documents, json_lines, tokenize

TEXT = prose(8000)  # three pieces
START, END = 0, 1


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_tokenizer(folder, splitter):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitter
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=["<s>", "</s>"])
    tokenizer.train_from_iterator([TEXT[:2000]], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", START)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    return tokenizer


@pytest.fixture
def tokenizer(tmp_path):
    return make_tokenizer(tmp_path, pre_tokenizers.Metaspace(prepend_scheme="first"))


def read_tokens(path, header=(20240520, 1), dtype="<u2"):
    tokens = np.fromfile(path, dtype, offset=1024).tolist()
    assert np.fromfile(path, "<i4", 3).tolist() == [*header, len(tokens)]
    return tokens


@pytest.mark.parametrize("splitter", [pre_tokenizers.ByteLevel(False), pre_tokenizers.Metaspace()])
def test_a_long_text_gets_the_tokens_of_one_call(tmp_path, splitter):
    tokenizer = make_tokenizer(tmp_path, splitter)
    (tmp_path / "text.txt").write_text(TEXT)
    json_lines(tmp_path / "more.jsonl", [{"text": "a model"}, {"text": "a loss"}])
    options = "--tokenizer . -o train.bin --eval-output eval.bin --eval-share 0.1"
    tokenize(f"text text.txt more.jsonl {options}")
    expected = [
        t for text in (TEXT, "a model", "a loss") for t in [*tokenizer.encode(text).ids, END]
    ]
    held_out = read_tokens(tmp_path / "eval.bin")
    assert read_tokens(tmp_path / "train.bin") + held_out == expected
    assert len(held_out) == round(len(expected) / 10)


def test_a_text_without_spaces_is_read_in_pieces_too(tmp_path):
    tokenizer, text = make_tokenizer(tmp_path, pre_tokenizers.ByteLevel(False)), "模型a。" * 9000
    (tmp_path / "text.txt").write_text(text)
    assert len(list(read_pieces(tmp_path / "text.txt"))) > 2
    tokenize("text text.txt --tokenizer . -o t.bin")
    assert read_tokens("t.bin") == [*tokenizer.encode(text).ids, END]


def test_a_model_with_code_of_its_own_is_tokenized_without_it(tmp_path, tokenizer):
    code = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(code | {"eos_token": "</s>"}))
    (tmp_path / "config.json").write_text('{"model_type": "own"}')
    (tmp_path / "text.txt").write_text("a model")
    tokenize("text text.txt --tokenizer . -o t.bin")
    assert read_tokens("t.bin") == [*tokenizer.encode("a model").ids, END]


def test_a_large_vocabulary_gets_32_bits(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "far": 70000, "end": 1}, "a"))
    (tmp_path / "tokenizer.json").write_text(tokenizer.to_str())
    (tmp_path / "text.txt").write_text("far")
    tokenize("text text.txt --tokenizer tokenizer.json --end end -o t.bin")
    assert read_tokens(tmp_path / "t.bin", (20240801, 7), "<u4") == [70000, 1]


def expected_exchange(tokenizer, prompt, answer):
    asked, whole = tokenizer.encode(prompt).ids, [*tokenizer.encode(prompt + answer).ids, END]
    return whole[:-1], [-1] * (len(asked) - 1) + whole[len(asked) :]


def test_pairs_are_packed_whole_with_their_prompts_masked(tmp_path, tokenizer, capsys):
    pairs = [("a model" + " of" * n, " the loss" * (n % 3 + 1)) for n in (9, 1, 8, 2, 0, 3)]
    records = [{"q": prompt, "a": answer} for prompt, answer in [*pairs, (TEXT[:200], "")]]
    json_lines(tmp_path / "pairs.jsonl", records)
    command = "pairs pairs.jsonl --tokenizer . --fields q a --seq 20 -o p.safetensors --skip-long"
    tokenize(command)
    assert "pairs.jsonl:7: it takes" in capsys.readouterr().err

    expected = sorted(expected_exchange(tokenizer, *pair) for pair in pairs)
    assert sorted(documents("p.safetensors")) == expected
    assert load_file("p.safetensors")["tokens"].shape == (4, 20)  # the fewest that hold 63 tokens


def test_preferences_stand_side_by_side(tmp_path, tokenizer):
    record = {"prompt": "a model", "chosen": " of the loss", "rejected": " is"}
    json_lines(tmp_path / "p.jsonl", [record])
    tokenize("preferences p.jsonl --tokenizer . --seq 9 -o p.safetensors")
    data = load_file(tmp_path / "p.safetensors")
    for i, field in enumerate(["chosen", "rejected"]):
        exchange = expected_exchange(tokenizer, record["prompt"], record[field])
        for name, values in zip(["tokens", "targets"], exchange, strict=True):
            assert data[name][0, i].tolist() == values + [-1] * (9 - len(values))


@pytest.mark.parametrize("eos", ["<|im_end|>", "</s>"])
@pytest.mark.parametrize("ending", ["<|im_end|>\n", "<|im_end|>"])
def test_an_answer_that_has_its_end_token_gets_no_second(tmp_path, tokenizer, eos, ending):
    tokenizer.add_special_tokens(["<|im_end|>"])
    tokenizer.save("tokenizer.json")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": eos}))
    json_lines("p.jsonl", [{"prompt": "a model", "answer": f" is{ending}"}])
    tokenize("pairs p.jsonl --tokenizer . --seq 20 -o p.safetensors")
    ((tokens, targets),) = documents("p.safetensors")
    assert [*tokens, targets[-1]] == tokenizer.encode("a model is<|im_end|>").ids


def test_a_text_that_has_its_end_token_gets_no_second(tmp_path, tokenizer):
    json_lines("t.jsonl", [{"text": "a model</s>\n"}])
    tokenize("text t.jsonl --tokenizer . -o t.bin")
    assert read_tokens("t.bin") == tokenizer.encode("a model</s>").ids


def test_a_llama_tokenizer_that_is_not_legacy_adds_no_space_after_a_special_token(tmp_path):
    vocabulary = {token: i for i, token in enumerate(["<s>", "</s>", "<unk>", "▁", "a", "b"])}
    stored = Tokenizer(models.BPE(vocabulary, []))
    stored.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    stored.add_special_tokens(["<s>", "</s>", "<unk>"])
    stored.save("tokenizer.json")
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": False}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "text.txt").write_text("a</s>b")
    tokenize("text text.txt --tokenizer . -o t.bin")
    assert stored.encode("a</s>b").ids == [3, 4, END, 3, 5]
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path).encode("a</s>b")
    assert read_tokens("t.bin") == [*theirs, END] == [3, 4, END, 5, END]


@pytest.mark.parametrize("options", ["--fields text", ""])
def test_of_a_csv_file_the_column_is_tokenized(tmp_path, tokenizer, options):
    (tmp_path / "d.csv").write_text('id,text\n1,a model\n2,"a loss, and"\n')
    tokenize(f"text d.csv {options} --tokenizer . -o t.bin")
    first, second = (tokenizer.encode(text).ids for text in ("a model", "a loss, and"))
    assert read_tokens("t.bin") == [*first, END, *second, END]


def test_a_tokenizer_file_of_any_name_and_a_pipe_will_do(tmp_path, tokenizer):
    (tmp_path / "tokenizer.json").rename("mine.json")
    reader, writer = os.pipe()
    os.write(writer, b"a model")
    os.close(writer)
    tokenize(f"text /dev/fd/{reader} --tokenizer mine.json -o t.bin")
    os.close(reader)
    assert read_tokens("t.bin") == [*tokenizer.encode("a model").ids, END]


@pytest.mark.parametrize(
    ("command", "content", "status", "message"),
    [
        ("text in.txt -o old.bin", b"caf\xe9", 1, "in.txt is not UTF-8"),
        ("text in.txt -o old.bin", b"", 1, "nothing to train on"),
        ("text in.txt -o in.txt", b"a", 2, "in.txt would be overwritten"),
        ("text in.jsonl -o old.bin", b'{"text": "a"}\n{"text": 1}', 1, "in.jsonl:2: 'text' must"),
        ("pairs in.txt --seq 1 -o p.safetensors", b'{"prompt":"a","answer":" b"}', 1, "--seq is 1"),
    ],
)
def test_bad_input_loses_nothing(tmp_path, tokenizer, capsys, command, content, status, message):
    (tmp_path / command.split()[1]).write_bytes(content)
    (tmp_path / "old.bin").write_text("an earlier run")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    tokenize(f"{command} --tokenizer .", status)
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
