# Qwen3.5-35B-A3B on Geometry3K, on one node of eight H100s.
# The hyperparameters are verl's; docs/recipes.md says where this differs, and what has not run.
name: qwen3.5-35b-a3b-geo3k
model:
  source: Qwen/Qwen3.5-35B-A3B
  context: 3072
data:
  source: hiyouga/geometry3k
  max_prompt_tokens: 1024
rewards:
  answer_format: boxed
  think: true
  weights: {format: 0.1, math: 0.9}
generation:
  max_new_tokens: 2048
  tp: 8
  gpu_memory_fraction: 0.6
train:
  steps: 975
  prompts_per_step: 32
  group_size: 5
  router_replay: auto
  loss: {kl: 0.01, dual_clip: 3}
  optimizer: {lr: 1.0e-6, weight_decay: 0.01}
  recompute: true
  offload_optimizer: true
  parallel: {tp: 2, ep: 8}
  checkpoints: {every: 20}
  validation: {every: 5, rows: 300}
cluster:
  runtime: container
  nodes: 1
  gpus_per_node: 8
  gpu: H100
