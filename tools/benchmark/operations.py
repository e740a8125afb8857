"""PyTorch's ways to multiply and to attend. The tuned peer times them, and takes the quickest."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmark.models import Model

Matmul = Callable[[Tensor, Tensor], Tensor]  # a times the transpose of b
Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]

VOCAB_MULTIPLE, LOSS_CHUNKS = 128, 2


def onednn_linear(a: Tensor, b: Tensor) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")
    return result


# torch.compile takes oneDNN's operation only with constant weights, so it must not see it.
opaque_linear = torch.library.custom_op("benchmark::linear", onednn_linear, mutates_args=())
opaque_linear.register_fake(lambda a, b: a.new_empty(a.shape[0], b.shape[0]))


def onednn_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Stock PyTorch gives float32 to MKL, which is slow on AMD's processors."""
    result: Tensor = opaque_linear(a, b) if torch.compiler.is_compiling() else onednn_linear(a, b)
    return result


def widened(matmul: Matmul, a: Tensor, b: Tensor) -> Tensor:
    """For a processor without bf16 instructions."""
    return matmul(a.float(), b.float()).to(a.dtype)


class LinearBy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matmul: Matmul, x: Tensor, weight: Tensor) -> Tensor:
        ctx.matmul = matmul
        ctx.save_for_backward(x, weight)
        with torch.autocast("cpu", enabled=False):
            return matmul(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        with torch.autocast("cpu", enabled=False):
            return None, ctx.matmul(gradient, weight.t()), ctx.matmul(gradient.t(), x.t())


def linear_by(
    matmul: Matmul, dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    y: Tensor = LinearBy.apply(matmul, x.flatten(0, -2).to(dtype), weight.to(dtype))
    return (y if bias is None else y + bias.to(dtype)).view(*x.shape[:-1], -1)


def sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    grouped = q.shape[1] != k.shape[1]
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped)


def cudnn_sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return sdpa(q, k, v)


def widened_sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return sdpa(q.float(), k.float(), v.float()).to(v.dtype)


def explicit_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    _, heads, length, head = q.shape
    k, v = (
        x.repeat_interleave(heads // x.shape[1], 1) if x.shape[1] < heads else x for x in (k, v)
    )
    mask = torch.full((length, length), -math.inf, dtype=v.dtype).triu(1)
    return (q.div(math.sqrt(head)) @ k.transpose(2, 3) + mask).softmax(-1) @ v


@dataclass(frozen=True)
class Operations:
    linear: Linear = functional.linear
    attention: Attention = sdpa
    description: str = ""
    vocab_multiple: int = 1  # the table is padded to it, and the loss ignores the padding
    loss_chunks: int = 1
    joins_weights: bool = False  # q, k and v in one matmul, and gate and up in another


def for_expert(device: str, dtype: torch.dtype) -> Operations:
    """What an expert changes, besides compiling and CUDA graphs."""
    attention = cudnn_sdpa if device == "cuda" and dtype != torch.float32 else sdpa
    return Operations(
        attention=attention,
        vocab_multiple=VOCAB_MULTIPLE,
        loss_chunks=LOSS_CHUNKS,
        joins_weights=True,
    )


def best_seconds(work: Callable[[], object], repeats: int) -> float:
    best = math.inf
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        best = min(best, time.perf_counter() - began)
    return best


def quickest(ways: dict[str, Any], *operands: Tensor | None) -> str:
    """Forward and backward. The ways take turns, so that a busy moment hurts all of them."""
    leaves = [x for x in operands if x is not None]

    def work(name: str) -> None:
        result = ways[name](*operands)
        torch.autograd.grad(result, leaves, result.detach())

    trials = [(best_seconds(partial(work, name), 1), name) for _ in range(6) for name in ways]
    return min(trials)[1]


def tune(model: Model, dtype: torch.dtype) -> Operations:
    def random(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype, requires_grad=True)

    linears: dict[str, Linear] = {"stock": functional.linear}
    attentions: dict[str, Attention] = {"SDPA": sdpa, "explicit": explicit_attention}
    matmuls: dict[str, Matmul] = {"oneDNN": onednn_matmul}
    if dtype != torch.float32:
        matmuls = {
            "widened": partial(widened, functional.linear),
            "widened oneDNN": partial(widened, onednn_matmul),
        }
        attentions["widened SDPA"] = widened_sdpa
    linears |= {name: partial(linear_by, matmul, dtype) for name, matmul in matmuls.items()}
    x, weight = random(4, model.length, model.width), random(model.hidden, model.width)
    linear = quickest(linears, x, weight, None)
    counts = model.heads, model.kv_heads, model.kv_heads
    attention = quickest(attentions, *(random(4, n, model.length, model.head) for n in counts))
    return Operations(linears[linear], attentions[attention], f"{linear} matmuls, {attention}")
