# The small models that `mlc doctor --measure` times. Each `kind` spends its time on one thing.

const kind = 0
const layers = 4

dim vocab = 256
dim seq = 64
dim heads = 1
dim head = 64
dim hidden = 64
const embed = (heads, head)
const given = layers * hidden  # to every kind, and mlc warns of a -D that nothing reads

model probe {
  input tokens: [seq] of vocab
  input targets: [seq] of vocab
  param table: [vocab, embed] = normal(1)
  let x = take(table, tokens, vocab)
  if kind == 0 || kind == 1 {
    param up: [embed, hidden] = normal(rsqrt(heads * head))
    param down: [hidden, embed] = normal(rsqrt(hidden))
    for i in 0..layers {
      let y = dot(dot(x, up, embed), down, hidden)
      if kind == 1 {
        y = x + y / layers  # however long the chain, its numbers stay finite and normal
      }
      x = y
    }
  } else if kind == 2 {
    for i in 0..layers {
      x = attention(x, x, x, seq, head, causal = true)
    }
  } else if kind == 3 {
    for i in 0..layers {
      x = 1 + gelu_tanh(x) * sigmoid(x) * 0.5
    }
  } else if kind == 4 {
    for i in 0..layers {
      x = dropout(x, 0.1)
    }
  } else if kind == 5 {
    for i in 0..layers {
      x = layer_norm(x, embed) as "norm.{i}"
    }
  }
  loss size = mean(x * x, embed) where targets >= 0
}

train {
  batch = 1
  steps = 12
  optimizer = sgd(momentum = 0.5)
  lr = 1e-6
}
