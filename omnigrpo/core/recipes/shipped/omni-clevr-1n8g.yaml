# Nemotron 3 Nano Omni on CLEVR-CoGenT, on one node of eight H100s.
# The hyperparameters are NeMo-RL's; docs/recipes.md says where this differs, and what has not run.
name: omni-clevr-1n8g
model:
  source: nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16
  revision: 24e67ea000b7c2837fc8f9488aa2008524fac8ba
  context: 8192
data:
  source: MMInstruction/Clevr_CoGenT_TrainA_70K_Complex
  held_out:
    valA: MMInstruction/Clevr_CoGenT_ValA
    valB: MMInstruction/Clevr_CoGenT_ValB
rewards:
  answer_format: tags
  think: true
  weights: {format: 0.2, exact: 0.8}
generation:
  engine: megatron  # vLLM cannot return this model's routes
  max_new_tokens: 4096
  max_images: 2
  tp: 8
  gpu_memory_fraction: 0.5
train:
  steps: 100
  prompts_per_step: 8
  group_size: 16
  updates_per_step: 8
  loss: {baseline: leave_one_out}
  optimizer: {lr: 2.0e-7, warmup_steps: 50, warmup_from: 0.1, weight_decay: 0.01, state: compact}
  router_replay: auto
  row_tokens: 16384
  recompute: true
  parallel: {tp: 8, ep: 8}
  checkpoints: {every: 10, keep_best: 3}
  validation: {every: 10, rows: 256}
evaluate:
  engine: auto  # vLLM where it is installed, as the model will be served
cluster:
  runtime: container
  nodes: 1
  gpus_per_node: 8
  gpu: H100
