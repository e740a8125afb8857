"""TRL's SFTTrainer with PEFT's LoRA. It logs as mlc's trainer does, until it is ended."""

import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer

RECORDS_A_STEP = 8  # TRL's default
IGNORED = -100


@dataclass(frozen=True)
class Job:
    model: str
    data: str
    out: str
    rank: int
    lr: float
    seq: int  # of mlc's packed examples
    batch: int  # likewise
    rows: str  # "padded", "single", "sorted" or "packed"
    tuned: bool
    compiled: bool
    attention: str


class Log(TrainerCallback):
    def __init__(self, out: str) -> None:
        self.path = Path(out, "metrics.jsonl")
        self.began, self.tokens = time.perf_counter(), 0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.perf_counter()

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        now = time.perf_counter()
        row = {"loss": given["logs"]["loss"], "seconds": now - self.began, "epoch": state.epoch}
        with self.path.open("a") as metrics:
            print(json.dumps(row | {"trained_tokens": self.tokens}), file=metrics)
        self.began, self.tokens = now, 0


def settings_of(job: Job) -> dict[str, Any]:
    rows = {"padded": RECORDS_A_STEP, "sorted": RECORDS_A_STEP // 2}.get(job.rows, 1)
    passes = job.batch if job.rows == "packed" else RECORDS_A_STEP // rows
    settings: dict[str, Any] = {
        "per_device_train_batch_size": rows,
        "gradient_accumulation_steps": passes,
    }
    if job.rows == "packed":
        settings |= {"packing": True}
    if job.rows == "packed" and job.compiled:
        settings |= {"pad_to_multiple_of": job.seq}  # one shape
    if job.tuned:
        # The weights are bf16 already, so autocast would only add casts.
        settings |= {"gradient_checkpointing": False, "bf16": False, "optim": "adamw_torch_fused"}
    return settings


def load_network(job: Job) -> Any:
    network: Any = AutoModelForCausalLM.from_pretrained(
        job.model,
        dtype=torch.bfloat16 if job.tuned else torch.float32,
        attn_implementation=job.attention,
    )
    if job.compiled:
        for layer in network.model.layers:  # they share their code, which saves minutes
            layer.compile(dynamic=job.rows != "packed")
    lora = LoraConfig(
        r=job.rank, lora_alpha=2 * job.rank, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    return get_peft_model(network, lora, autocast_adapter_dtype=not job.tuned)


def main(job: Job) -> None:
    log = Log(job.out)

    class Counting(SFTTrainer):
        def training_step(self, model: Any, inputs: Any, *rest: Any, **more: Any) -> Any:
            log.tokens += int((inputs["labels"][:, 1:] != IGNORED).sum())
            return super().training_step(model, inputs, *rest, **more)  # type: ignore[no-untyped-call]

    settings = SFTConfig(
        output_dir=job.out,
        use_cpu=True,
        assistant_only_loss=True,
        learning_rate=job.lr,
        max_length=job.seq,
        num_train_epochs=10**6,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings_of(job),
    )
    records = [json.loads(line) for line in Path(job.data).read_text().splitlines()]
    if job.rows == "sorted":
        records.sort(key=lambda record: len(str(record)))
    tokenizer: Any = AutoTokenizer
    Counting(
        load_network(job),
        settings,
        train_dataset=Dataset.from_list(records),
        processing_class=tokenizer.from_pretrained(job.model),
        callbacks=[log],
    ).train()


if __name__ == "__main__":
    main(Job(**json.loads(sys.argv[1])))
