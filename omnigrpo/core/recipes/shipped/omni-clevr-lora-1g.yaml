# Nemotron 3 Nano Omni on CLEVR-CoGenT with LoRA, on one H100 or H200.
# Rollouts are sampled from the trainer's own weights, so the GPU holds the model once.
name: omni-clevr-lora-1g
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
  engine: megatron
  max_new_tokens: 4096
  max_images: 2
train:
  steps: 100
  prompts_per_step: 8
  group_size: 16
  lora: {rank: 16}
  router_replay: auto
  loss: {baseline: leave_one_out}
  optimizer: {lr: 1.0e-5, warmup_steps: 10, state: compact}
  row_tokens: 16384
  recompute: true
  checkpoints: {every: 10, keep_best: 3}
  validation: {every: 10, rows: 256}
evaluate:
  max_rows: 1024
cluster:
  gpus_per_node: 1
  gpu: H100
