# SmolVLM-256M learns to count shapes, on a CPU, in minutes.
name: quickstart
model:
  source: HuggingFaceTB/SmolVLM-256M-Instruct
  context: 512
data:
  source: synthetic:counting
  held_out_share: 0.35
rewards:
  answer_format: bare
  weights: {exact: 1}
generation:
  max_new_tokens: 8
train:
  steps: 24
  prompts_per_step: 8
  group_size: 8
  precision: auto
  freeze: [tower]
  row_tokens: 1024
  optimizer: {lr: 1.0e-5}
  checkpoints: {every: 12}
