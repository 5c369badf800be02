# A tiny random Omni through the whole flow, on two ranks. It proves an install, not a model.
name: smoke
model:
  source: random:tiny-omni
  context: 512
data:
  source: synthetic:counting
  synthetic: {images: 24, size: 32}
  held_out_share: 0.25
rewards:
  answer_format: bare
  # A random model is never right, so it is also paid for letters: that makes its rewards vary.
  weights: {exact: 0.5, "omnigrpo.core.rewards.examples:letter_share": 0.5}
generation:
  max_new_tokens: 8
  cpu_cache_gib: 0.1
train:
  steps: 4
  prompts_per_step: 4
  group_size: 4
  precision: fp32
  optimizer: {lr: 1.0e-3}
  parallel: {tp: 2, ep: 2}
cluster:
  cpu_ranks: 2
