# Omni's real widths and vocabulary, with 14 layers and 32 experts of random weights, on one GPU.
# It proves the kernels and times the loop. It teaches nothing of use.
name: omni-slice
model:
  source: random:omni-slice
  context: 1024
data:
  source: synthetic:counting
  synthetic: {images: 128}
  held_out_share: 0.2
rewards:
  answer_format: bare
  # About one completion in eight draws a letter, so the rewards of most groups differ.
  weights: {exact: 0.5, "omnigrpo.core.rewards.examples:letter_share": 0.5}
generation:
  engine: megatron  # vLLM cannot return this model's routes
  max_new_tokens: 256
train:
  steps: 12
  prompts_per_step: 8
  group_size: 16
  optimizer: {state: compact}
  router_replay: auto
  row_tokens: 18432
  checkpoints: {background: false}
  # Random weights in bf16 are 0.12 from fp32 in mean logprob, whoever computes them (docs/performance.md).
  watchdog: {tmpe: 1.5}
cluster:
  gpus_per_node: 1
  gpu: H100
