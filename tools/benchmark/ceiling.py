"""Prints, as JSON, the best rate at which PyTorch multiplies large matrices on a device."""

import json
import sys
from functools import partial

import torch
from torch.nn import functional

from benchmark.operations import Matmul, best_seconds, onednn_matmul

SIDES = {"cpu": 1536, "cuda": 8192}


def best_rate(device: str, dtype: torch.dtype, matmul: Matmul) -> float:
    side = SIDES[device]
    a, b = (torch.randn(side, side, dtype=dtype, device=device) for _ in range(2))

    def work() -> None:
        matmul(a, b)[0, 0].item()  # waits for a GPU

    return 2 * side**3 / best_seconds(work, 12)


def main(device: str) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("this PyTorch finds no GPU; give --peers none to run mlc alone")
    rate = partial(best_rate, device)
    rates = {"fp32": rate(torch.float32, functional.linear)}
    if device == "cpu":
        rates["fp32"] = max(rates["fp32"], rate(torch.float32, onednn_matmul))
    # bf16 can always be widened. Without oneDNN's help, it would take minutes on a CPU.
    has_bf16 = device == "cuda" or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    rates["bf16"] = max(rates["fp32"], rate(torch.bfloat16, functional.linear) if has_bf16 else 0)
    name = (
        torch.cuda.get_device_name()
        if device == "cuda"
        else torch.backends.cpu.get_cpu_capability()
    )
    print(json.dumps({"version": torch.__version__, "device": name, "rates": rates}))


if __name__ == "__main__":
    main(sys.argv[1])
