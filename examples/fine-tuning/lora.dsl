# LoRA (Hu et al. 2021): the model stays frozen, and each matrix of its blocks learns a change of
# low rank. The new parameters have the names and shapes that PEFT gives them, and an export
# merges them into the matrices.

import "base.dsl"

dim lora_rank = 8
const lora_alpha = 16

fn project(x, from, to, bias = false) {
  config "adapter.r" = lora_rank
  config "adapter.lora_alpha" = lora_alpha
  param down as "lora_A.weight": [lora_rank, from] = uniform(-rsqrt(from), rsqrt(from))
  param up as "lora_B.weight": [to, lora_rank] = 0
  let scale = lora_alpha / lora_rank
  let change = dot(scale * dot(x, down, from), up, lora_rank)
  let y = linear(x, from, to, bias, init_std) + change
  let weight = parameter("weight")
  export weight = weight + scale * dot(up, down, lora_rank)
  return y
}

train {
  trainable = "*.lora_*"
  lr = 2e-4
}
