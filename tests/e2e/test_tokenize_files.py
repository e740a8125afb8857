"""However a file is saved, it gives the same tokens or a message with the cause."""

import csv
import gzip
import io
import json
import math
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from harness import BUILD, ROOT, run
from tokenizing import (
    assistant,
    convert,
    json_lines,
    marked,
    turns,
    user,
)

pytestmark = pytest.mark.usefixtures("chat")

# What a table would take for a number, a time or a missing value, and what needs quotes.
ANSWERS = ["007", "2024-01-01", "None", "1.50", 'a, "b";\nc\u2028é']
PAIRS = [{"question": "NA", "answer": answer} for answer in ANSWERS]
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
CHATS = [{"messages": [user("NA"), assistant(answer)]} for answer in ANSWERS]
CHATS.append({"messages": [user("q"), assistant("", tool_calls=[CALL])], "tools": [CALL]})


def as_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def as_csv(records, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[-1]), **dialect)
    writer.writeheader()
    for record in records:
        writer.writerow({k: v if isinstance(v, str) else json.dumps(v) for k, v in record.items()})
    return text.getvalue().encode()


def as_parquet(records):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(records)), file)
    return file.getvalue()


def from_windows(content):
    return b"\xef\xbb\xbf" + content.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n") + b"\r\n"


WAYS = {
    "d.jsonl": as_lines,
    "lines.json": as_lines,
    "d[1]::a*.JSONL": as_lines,
    "windows.jsonl": lambda records: from_windows(b"\n" + as_lines(records)),
    "array.json": lambda records: json.dumps(records).encode(),
    "array.jsonl": lambda records: from_windows(b"\n" + json.dumps(records, indent=2).encode()),
    "objects.json": lambda records: "".join(json.dumps(r, indent=2) for r in records).encode(),
    "d.csv": as_csv,
    "excel.csv": lambda records: from_windows(as_csv(records, delimiter=";") + b";\n"),
    "quoted.csv": lambda records: from_windows(as_csv(records, quoting=csv.QUOTE_ALL)),
    "d.tsv": lambda records: as_csv(records, delimiter="\t"),
    "d.parquet": as_parquet,
}


@pytest.mark.parametrize("name", WAYS)
def test_every_way_to_save_gives_the_same_tokens(chat, name):
    expected = [turns("user NA", f"assistant «{answer}»") for answer in ANSWERS]
    Path(name).write_bytes(WAYS[name](PAIRS))
    convert(name)
    assert sorted(marked(chat)) == sorted(expected)

    Path(f"{name}.gz").write_bytes(gzip.compress(WAYS[name](CHATS)))
    convert(f"{name}.gz")
    call = f"assistant «<call>{json.dumps(CALL['function'])}»"
    expected.append(f"Tools: {json.dumps([CALL])}\n" + turns("user q", call))
    assert sorted(marked(chat)) == sorted(expected)


LINE = b'{"question": "q", "answer": "a"}'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.jsonl", LINE + b"\n\n" + LINE[:-3], "d.jsonl:3: each line must be a JSON object"),
        ("d.jsonl", LINE + b'\n{"text": "caf\xe9"}', "d.jsonl:2: it is not UTF-8"),
        ("d.jsonl", LINE.decode().encode("utf-16"), "d.jsonl is not UTF-8"),
        ("d.jsonl", b"", "d.jsonl is empty"),
        ("d.jsonl.gz", gzip.compress(LINE * 9)[:-9], "cannot read d.jsonl.gz: Compressed file"),
        ("d.json", b"[" + LINE + b", {'a': 1}]", "d.json: record 2 is not JSON"),
        ("d.json", b"[" + LINE + b", {}]", "d.json, record 2: its columns [] fit no layout"),
        ("d.csv", b"question,answer\n\nq,a, or b\n", "d.csv, row 3: it has more cells"),
        ("d.csv", b"Title\nquestion,answer\nq,a\n", "the header, ['Title']. The header must be"),
        ("d.csv", b"question,answer\nq\n", "d.csv, row 2: it has nothing to train on"),
        ("d.csv", b'question,answer\nq,"a\n', "cannot read d.csv: "),
        ("d.csv", b"question,answer\nq,caf\xe9\n", "d.csv is not UTF-8"),
        ("d.csv", b"text,text\na,b\n", "two columns are named 'text'"),
        ("d.csv", f'chosen,rejected\n"{[user("q")]}",b'.encode(), "in 'chosen' must be JSON"),
        ("d.parquet", LINE, "cannot read d.parquet: "),
        ("d.xlsx", b"PK", "cannot tell the format of d.xlsx"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_gets_its_cause(capsys, name, content, message):
    Path(name).write_bytes(content)
    convert(name, 1)
    assert message in capsys.readouterr().err


def test_a_line_that_is_not_json_can_be_skipped():
    Path("d.jsonl").write_bytes(LINE[:-3] + b"\n" + LINE)
    summary = convert("d.jsonl --skip-bad")
    assert (summary["skipped"], summary["train"]["records"]) == (1, 1)


WATCHED = """
import atexit, runpy, sys
calls = ("socket.connect", "socket.getaddrinfo")
sys.addaudithook(lambda event, _: event in calls and print(event))
atexit.register(lambda: "torch" in sys.modules and print("torch"))
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""
COUNTER = """
dim seq = 64
dim vocab = 300
model counter {
  input tokens: [seq] of vocab
  input targets: [seq] of vocab
  param table: [vocab] = 0
  loss next = cross_entropy(table, targets, vocab) where targets >= 0
}
train {
  optimizer = sgd()
  lr = 0.1
}
"""


def test_the_command_needs_no_network_and_no_pytorch_and_feeds_a_trainer(work):
    names = ["d.jsonl", "array.json", "d.csv", "d.parquet"]
    for name in names:
        Path(name).write_bytes(WAYS[name](PAIRS))
    command = [BUILD / "bin" / "mlc-tokenize", *names, "--tokenizer", "model"]
    result = run(sys.executable, "-c", WATCHED, *command, "-o", "out.safetensors")
    (line,) = result.stdout.splitlines()
    assert line.startswith("out.safetensors: 20 records") and not result.stderr
    trainer = work.compile(work.model(COUNTER), "--precision fp32", batch=2, steps=1)
    trained = trainer.train("out.safetensors", "--data-ignore", "positions segments")
    assert trained.losses == pytest.approx([math.log(300)])


@pytest.mark.long(seconds=240)
def test_memory_does_not_grow_with_the_input():
    table = run(sys.executable, ROOT / "tools" / "bench-tokenize", "model", timeout=1800).stdout
    peaks = [line.split("|")[-3:-1] for line in table.splitlines()[2:]]
    assert len(peaks) == 6 and all(float(large) < 1.15 * float(small) for small, large in peaks)


def test_without_its_libraries_the_command_says_how_to_get_them(tmp_path):
    json_lines("d.jsonl", PAIRS)
    command = [BUILD / "bin" / "mlc-tokenize", "d.jsonl", "--tokenizer", "model"]
    command += ["-o", "out.safetensors"]
    result = run(sys.executable, "-S", *command, status=1, env={"XDG_DATA_HOME": str(tmp_path)})
    assert "datasets" in result.stderr and "run: mlc-tokenize --install" in result.stderr
