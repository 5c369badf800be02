# Nemotron 3 Nano Omni on MMPR-Tiny, on four nodes of eight H100s.
# The hyperparameters are NeMo-RL's; docs/recipes.md says where this differs, and what has not run.
name: omni-mmpr-4n8g
model:
  source: nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16
  revision: 24e67ea000b7c2837fc8f9488aa2008524fac8ba
  context: 8192
data:
  source: OpenGVLab/MMPR-Tiny
  held_out_share: 0.008
rewards:
  answer_format: boxed
  think: true
  weights: {format: 0.1, math: 0.9}
generation:
  engine: megatron  # vLLM cannot return this model's routes
  max_new_tokens: 8192
  tp: 2
  gpu_memory_fraction: 0.75
train:
  steps: 100
  prompts_per_step: 512
  group_size: 16
  updates_per_step: 4
  loss: {baseline: leave_one_out, level: sequence, clip_low: 0.2, clip_high: 0.28, mask_truncated: true}
  optimizer: {lr: 3.0e-6, warmup_steps: 10, warmup_from: 0.01, beta2: 0.99, state: compact}
  router_replay: auto
  row_tokens: 16384
  recompute: true
  parallel: {tp: 8, ep: 16}
  checkpoints: {every: 10, keep_best: 4}
  validation: {every: 10, rows: 256}
evaluate:
  engine: auto  # vLLM where it is installed, as the model will be served
cluster:
  runtime: container
  nodes: 4
  gpus_per_node: 8
  gpu: H100
  rdma: true
  # Name your four machines' engines, or set the runtime to slurm, kuberay or ray.
  # container: {hosts: ["ssh://node1", "ssh://node2", "ssh://node3", "ssh://node4"]}
