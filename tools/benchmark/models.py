"""The models that are measured, and the optimizer that all of them use."""

from dataclasses import dataclass
from typing import Literal

LR, BETA2, WEIGHT_DECAY, CLIP = 3e-4, 0.95, 0.1, 1.0
ROPE_THETA = 10000


@dataclass(frozen=True)
class Model:
    family: Literal["gpt2", "llama"]  # also the name of its file in examples/
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocab: int
    length: int
    batch: int

    @property
    def head(self) -> int:
        return self.width // self.heads

    @property
    def tokens(self) -> int:
        return self.batch * self.length

    @property
    def operations_per_token(self) -> int:
        """Of the products, forward and backward. Causal attention needs half of its scores."""
        attention = 2 * (self.heads + self.kv_heads) * self.head * self.width
        mlp = (2 if self.family == "gpt2" else 3) * self.width * self.hidden
        scores = self.length * self.width
        return 6 * (self.layers * (attention + mlp + scores) + self.vocab * self.width)

    def definitions(self) -> dict[str, object]:
        """What turns the example into this model."""
        shapes: dict[str, dict[str, object]] = {
            "gpt2": {"heads": self.heads, "context": self.length},
            "llama": {
                "kv_heads": self.kv_heads,
                "group": self.heads // self.kv_heads,
                "freq": self.head // 2,
                "seq": self.length,
                "theta": ROPE_THETA,
            },
        }
        return shapes[self.family] | {
            "layers": self.layers,
            "embed": self.width,
            "hidden": self.hidden,
            "vocab": self.vocab,
            "batch": self.batch,
            "optimizer": f"adamw(beta2 = {BETA2}, weight_decay = {WEIGHT_DECAY})",
            "lr": LR,
            "lr_schedule": 1,
            "clip": CLIP,
        }

    def __str__(self) -> str:
        return (
            f"{self.layers} layers, width {self.width}, {self.heads} heads, "
            f"vocabulary {self.vocab}, batch {self.batch} x {self.length}"
        )


MODELS = {
    "gpt-11m": Model("gpt2", 6, 384, 1536, 6, 6, 256, 256, 8),
    "llama-10m": Model("llama", 6, 384, 1024, 6, 2, 256, 256, 8),
    "gpt2-124m": Model("gpt2", 12, 768, 3072, 12, 12, 50257, 256, 4),
    "llama-135m": Model("llama", 30, 576, 1536, 9, 3, 49152, 256, 4),
    "gpt2-124m-long": Model("gpt2", 12, 768, 3072, 12, 12, 50257, 1024, 16),
    "llama-1b": Model("llama", 22, 2048, 5632, 32, 4, 32000, 2048, 4),
    "gpt-tiny": Model("gpt2", 1, 32, 128, 2, 2, 257, 16, 4),
    "llama-tiny": Model("llama", 1, 32, 64, 4, 2, 256, 16, 4),
}
