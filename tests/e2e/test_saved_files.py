"""Files saved as people save them give the result of clean ones, or a message with the cause."""

import json

import pytest

from harness import mlc, run

pytestmark = pytest.mark.sanitized

MODEL = """# Un modèle
dim a = 3
model m {
  input x: [a]
  param w as "poids é": [a] = 1.5  # café
  loss fit = pow(w * x - 1, 2)
}
train { batch = 2 steps = 1 optimizer = sgd() lr = 0.5 }
"""
CLUSTER = {"name": "café", "base": "a100", "memory": 3e10, "network_latency": 2e-5}
CONFIG = {"model_type": "gpt2", "n_layer": 3, "_name_or_path": "C:\\modèles"}

HARMLESS = {
    "windows": lambda text: ("\ufeff" + text).replace("\n", "\r\n"),
    "tabs": lambda text: text.replace("  ", "\t").replace("\n", " \t\n"),
    "no last line end": str.rstrip,
}


@pytest.fixture(scope="module")
def trainer(shared_work):
    return shared_work.compile(shared_work.model(MODEL), "--dump-ir")


@pytest.fixture(params=["model", "dump", "cluster", "config"])
def kind(request, trainer, tmp_path):
    """A clean text, and a function that saves bytes and gives what mlc makes of them."""
    folder = tmp_path / "Mes modèles 日本"
    folder.mkdir()
    (folder / "m.dsl").write_text(MODEL)
    dump = trainer.folder / "ir" / "00-elaborate.ir"
    name, text, command = {
        "model": ("m.dsl", MODEL, ["verify", folder / "m.dsl", "--ir", dump]),
        "dump": ("m.ir", "# café\n" + dump.read_text(), ["opt", folder / "m.ir"]),
        "cluster": (
            "c.json",
            CLUSTER,
            ["plan", folder / "m.dsl", "--gpus", 2, "--cluster", folder / "c.json"],
        ),
        "config": ("config.json", CONFIG, ["import", folder]),
    }[request.param]

    def read(content, status=0):
        (folder / name).write_bytes(content)
        result = mlc(*command, status=status)
        assert not status or str(folder / name) in result.stderr
        return result.stderr if status else result.stdout

    is_json = isinstance(text, dict)
    return json.dumps(text, indent=2, ensure_ascii=False) + "\n" if is_json else text, read


def test_harmless_differences_change_nothing(kind):
    text, read = kind
    expected = read(text.encode())
    for name, change in HARMLESS.items():
        assert read(change(text).encode()) == expected != "", name


def test_utf16_and_an_empty_file_are_named(kind):
    text, read = kind
    assert "is UTF-16" in read(text.encode("utf-16"), status=1)
    assert "is empty" in read(b"", status=1)


@pytest.mark.parametrize("kind", ["model", "cluster", "config"], indirect=True)
def test_accents_in_another_encoding_are_not_misread(kind):
    text, read = kind
    assert "UTF-8" in read(text.encode("cp1252"), status=1)


@pytest.mark.parametrize("kind", ["cluster", "config"], indirect=True)
def test_what_json_lacks_is_named(kind):
    text, read = kind
    assert "no comments" in read(f"// ours\n{text}".encode(), status=1)
    assert "no comma after the last" in read(text.replace("\n}", ",\n}").encode(), status=1)


@pytest.mark.parametrize(
    ("kind", "clean", "pasted", "cause"),
    [
        ("model", "dim", "\x1b[32mdim", "control character 0x1B"),
        ("model", "dim", "\u200bdim", "invisible character"),
        ("model", "dim", "\ufeffdim", "invisible character"),
        ("model", '"poids é"', "“poids é”", "curly quote"),
        ("cluster", "{", "```json\n{", "Markdown"),
        ("cluster", "2e-05", "NaN", "only finite numbers"),
        ("cluster", "2e-05", "Infinity", "only finite numbers"),
        ("cluster", "2e-05", '"20 us"', "no quotes and no unit"),
    ],
    indirect=["kind"],
)
def test_what_pasting_brings_along_is_named(kind, clean, pasted, cause):
    text, read = kind
    assert cause in read(text.replace(clean, pasted).encode(), status=1)


def test_a_trainer_exports_a_config_that_has_a_byte_order_mark(trainer, tmp_path):
    start, end = tmp_path / "start", tmp_path / "end"
    start.mkdir()
    (start / "config.json").write_text(HARMLESS["windows"](json.dumps(CONFIG, indent=2)))
    train = [trainer.folder / "train", "--steps", 0, "--device", "cpu", "--out", tmp_path / "run"]
    run(*train, "--export", start / "model.safetensors")
    run(*train, "--fresh", "--init", start, "--export", end)
    assert json.loads((end / "config.json").read_text()).items() >= CONFIG.items()
