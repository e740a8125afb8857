"""The docs show what the product really does."""

import re
import shlex
from functools import cache

from harness import ROOT, mlc


def without_numbering(line):
    return re.sub(r"~\d+|(?<=kernel )\d+|(?<=via )\d+|(?<=staging )\d+|\s+# .*", "", line).strip()


def test_the_ir_in_the_pass_docs_is_real(tmp_path):
    page = (ROOT / "docs" / "internals" / "passes.md").read_text()
    command = re.search(r"```sh\nmlc (.*?)```", page, re.DOTALL)[1].replace("\\\n", "")

    @cache
    def dumps(more_options):
        mlc(*shlex.split(command + more_options), "-o", tmp_path, cwd=ROOT)
        by_pass = {}
        for dump in (tmp_path / "ir").glob("??-*"):  # passes, and not their steps
            lines = by_pass.setdefault(dump.stem.split("-")[1], set())
            lines.update(map(without_numbering, dump.read_text().splitlines()))
        return by_pass

    excerpts = re.findall(r"```ir (\w+)([^\n]*)\n(.*?)```", page, re.DOTALL)
    assert {name for name, _, _ in excerpts} == dumps("").keys()
    for name, options, text in excerpts:
        for line in map(without_numbering, text.splitlines()):
            assert line in dumps(options)[name], f"not in the dump after {name}: {line}"


def test_links_between_the_docs_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    links = [
        (page, target)
        for page in pages
        for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text())
    ]
    assert links
    assert [link for link in links if not (link[0].parent / link[1]).exists()] == []
