"""Made-up questions and answers, of about the lengths that instruction data has."""

import random
import re
from collections.abc import Iterator
from pathlib import Path

WORDS = Path(__file__).resolve().parents[2] / "LICENSE"


def records(count: int) -> Iterator[dict[str, str]]:
    words = re.findall(r"[A-Za-z]+", WORDS.read_text())
    chance = random.Random(0)

    def sentence(most: int) -> str:
        return " ".join(chance.choices(words, k=chance.randint(5, most))).lower() + "."

    return ({"question": sentence(50), "answer": sentence(200)} for _ in range(count))
