# DeepSeek-V3 on DeepScaleR's maths problems, on 64 nodes of eight H100s.
# docs/recipes.md says how it adapts to other GPUs, and what has not run.
name: deepseek-v3-math
model:
  source: deepseek-ai/DeepSeek-V3
  context: 5120
data:
  source: agentica-org/DeepScaleR-Preview-Dataset
  text_only_rows: true
  held_out_share: 0.01
  max_prompt_tokens: 1024
rewards:
  answer_format: boxed
  weights: {math: 1}
generation:
  max_new_tokens: 4096
  tp: 32  # four nodes hold its 1,250 GiB of weights
  gpu_memory_fraction: 0.75
evaluate:
  across_nodes: true
train:
  prompts_per_step: 128
  group_size: 16
  router_replay: auto
  loss: {clip_high: 0.28, importance_cap: 2, mask_truncated: true}
  optimizer: {lr: 1.0e-6, warmup_steps: 10, state: compact}
  row_tokens: 8192
  recompute: true
  parallel: {tp: 2, pp: 16, ep: 32}
  dispatcher: deepep
  validation: {every: 10}
cluster:
  runtime: slurm
  nodes: 64
  gpus_per_node: 8
  gpu: H100
  rdma: true
  slurm: {save_seconds: 1800}
