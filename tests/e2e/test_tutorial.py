"""The commands of the README and the tutorial work, and the other guides name what exists."""

import os
import re
import shutil

import pytest

from harness import BUILD, EXAMPLES, ROOT, Run, mlc, run
from pages import code_blocks, run_blocks

DOCS = ROOT / "docs"
SHORTER = {
    "steps = 200": "steps = 4",
    "--steps 100": "--steps 2",
    "batch = 16": "batch = 4",
    "layers = 2": "layers = 1",
}


def test_the_commands_of_the_readme_work(tmp_path):
    """On a smaller GPT and fewer ranks; test_main_job.py trains the real one on 32. The scripts in
    tools/ build and test, so they cannot run from here."""
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    (tmp_path / "examples" / "gpt.dsl").write_text(
        f'import "{EXAMPLES / "gpt.dsl"}"\n'
        "const layers = 1 dim embed = 16 dim seq = 8 train { batch = 2 steps = 2 }"
    )
    (tmp_path / "build").symlink_to(BUILD)
    shutil.copy(ROOT / "LICENSE", tmp_path / "input.txt")
    page = (ROOT / "README.md").read_text().replace("--tp 8 --pp 4", "--tp 2 --pp 2")
    scripts = re.findall(r"^tools/\S+", page, re.MULTILINE)
    assert scripts and all(os.access(ROOT / script, os.X_OK) for script in scripts)

    blocks = code_blocks(re.sub(r"^tools/.*", "", page, flags=re.MULTILINE))
    inline = [("sh", command) for command in re.findall(r"`(mlc \w+ examples/[^`]*)`", page)]
    run_blocks(blocks + inline, tmp_path)
    assert len(Run(tmp_path / "runs" / "gpt", "", "").losses) == 2


@pytest.mark.parametrize("steps", [4, pytest.param(200, marks=pytest.mark.long(seconds=30))])
def test_the_tutorial_works(tmp_path, steps):
    page = (DOCS / "tutorial.md").read_text()
    for written, shorter in SHORTER.items() if steps == 4 else ():
        assert written in page
        page = page.replace(written, shorter)
    printed = "".join(run_blocks(code_blocks(page), tmp_path))
    assert "Every pass preserves" in printed
    result = Run(tmp_path / "runs" / "tiny", "", "")
    assert [step["step"] for step in result.metrics] == list(range(1, steps + 1))
    halfway, last = (evaluation["eval_loss"] for evaluation in result.evaluations)
    assert last < halfway
    assert (tmp_path / "tiny.safetensors").exists()


def test_the_options_beside_those_of_other_trainers_exist():
    page = (DOCS / "migrating.md").read_text()
    ours = " ".join(re.findall(r"^\| (.*?) \|", page, re.MULTILINE))
    known = mlc("help", "run").stdout + mlc("help", "train").stdout
    options = set(re.findall(r"--[a-z-]+", ours))
    assert "--tp" in options and options <= set(re.findall(r"--[a-z-]+", known))


def test_the_messages_to_troubleshoot_are_in_the_source():
    folders = ["ir", "frontend", "plan", "cost", "passes", "search", "runtime", "cli", "tools"]
    source = run("grep", "-rh", '"', "--include=*.[cl]", *folders, cwd=ROOT).stdout
    source = re.sub(r'"\s*\n\s*"', "", source)  # joins literals, as C does
    page = (DOCS / "troubleshooting.md").read_text()
    cells = re.findall(r"^\| (`.*?`) \|", page, re.MULTILINE)
    messages = re.findall(r"`(.*?)`", " ".join(cells))
    assert messages and [message for message in messages if message not in source] == []


def test_the_files_to_extend_exist():
    paths = re.findall(r"`(\w+/[\w./]*)`", (DOCS / "internals" / "extending.md").read_text())
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []
