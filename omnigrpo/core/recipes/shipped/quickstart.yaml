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
  temperature: 1.5  # the model is sure of its wrong counts, and a group that agrees teaches nothing
train:
  steps: 16
  prompts_per_step: 8
  group_size: 16
  precision: auto
  freeze: [tower]
  row_tokens: 1024
  optimizer: {lr: 1.5e-5}
  checkpoints: {every: 8, background: false}
