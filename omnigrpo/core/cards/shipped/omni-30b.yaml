# `omnigrpo cards fill` rewrites this file from a real run. docs/development.md has the format.
format_version: 1
title: Nemotron 3 Nano Omni 30B
model: nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16
summary: The released model. Each setup takes the first 12 steps of its recipe, which shows that it runs and how
  fast, not what it learns. The layouts of CLEVR and MMPR have run in small, with random weights and their ranks sharing
  one H200 on torch 2.11. That verifies no item here.
setups:
  clevr:
    title: CLEVR, 8 GPUs
    hardware: H100
    recipe: omni-clevr-1n8g
    overrides: [train.steps=12]
    items:
      convert: {status: unverified}
      round_trip: {status: unverified}
      forward_parity: {status: unverified}
      train: {status: unverified}
      resume: {status: unverified}
      evaluate: {status: unverified}
      serve: {status: unverified}
  mmpr:
    title: MMPR, 32 GPUs
    hardware: H100
    recipe: omni-mmpr-4n8g
    overrides: [train.steps=12]
    note: Add your cluster with `--set`, such as `--set cluster.runtime=slurm`.
    items:
      train: {status: unverified}
      resume: {status: unverified}
      evaluate: {status: unverified}
  32k:
    title: 32K context, 32 GPUs
    hardware: H100
    recipe: omni-mmpr-32k-4n8g
    overrides: [train.steps=12]
    note: Add your cluster with `--set`, such as `--set cluster.runtime=slurm`.
    items:
      long_context: {status: unverified}
  lora:
    title: CLEVR with LoRA, 1 GPU
    hardware: H100
    recipe: omni-clevr-lora-1g
    overrides: [train.steps=12]
    items:
      train: {status: unverified}
      resume: {status: unverified}
      evaluate: {status: unverified}
      serve: {status: unverified}
  lora-h100:
    title: LoRA on one H100
    hardware: H100
    recipe: omni-clevr-lora-1g
    overrides: [model.source=random:omni-30b, model.revision=null, data.source=synthetic:counting, 'data.held_out={}',
      'rewards.weights={"omnigrpo.core.benchmarks.step_workload:scattered_reward": 1}',
      generation.max_new_tokens=128, train.steps=10, train.checkpoints.every=9, train.checkpoints.keep_best=0, train.validation.every=0, cluster.gpu=H100]
    library_only: true
    random_weights: true
    note: The weights are random and made on the GPU, and the rewards are arbitrary. It shows that the full model fits and steps, and nothing about the released weights.
    items:
      train: {status: unverified}
      resume: {status: unverified}
      evaluate: {status: unverified}
  lora-h200:
    title: LoRA on one H200
    hardware: H200
    recipe: omni-clevr-lora-1g
    overrides: [model.source=random:omni-30b, model.revision=null, data.source=synthetic:counting, 'data.held_out={}',
      'rewards.weights={"omnigrpo.core.benchmarks.step_workload:scattered_reward": 1}',
      generation.max_new_tokens=128, train.steps=10, train.checkpoints.every=9, train.checkpoints.keep_best=0, train.validation.every=0, cluster.gpu=H200]
    library_only: true
    random_weights: true
    note: The weights are random and made on the GPU, and the rewards are arbitrary. It shows that the full model fits and steps, and nothing about the released weights.
    items:
      train: {status: unverified}
      resume: {status: unverified}
      evaluate: {status: unverified}
  fp8:
    title: FP8
    hardware: H100
    recipe: omni-clevr-1n8g
    overrides: [train.steps=12, train.precision=fp8, train.emulate_precision=false]
    items:
      train: {status: unverified}
  deepep:
    title: Flex dispatch with DeepEP
    hardware: H100
    recipe: omni-clevr-1n8g
    overrides: [train.steps=12, train.dispatcher=deepep, 'cluster.image=omnigrpo:cuda-deepep']
    items:
      train: {status: unverified}
  b200:
    title: MXFP8
    hardware: B200
    recipe: omni-clevr-1n8g
    overrides: [train.steps=12, cluster.gpu=B200, train.precision=mxfp8, train.emulate_precision=false]
    items:
      convert: {status: unverified}
      round_trip: {status: unverified}
      forward_parity: {status: unverified}
      train: {status: unverified}
      resume: {status: unverified}
      evaluate: {status: unverified}
      serve: {status: unverified}
  b200-32k:
    title: MXFP8, 32K context
    hardware: B200
    recipe: omni-mmpr-32k-4n8g
    overrides: [train.steps=12, cluster.gpu=B200, train.precision=mxfp8, train.emulate_precision=false]
    note: Add your cluster with `--set`, such as `--set cluster.runtime=slurm`.
    items:
      long_context: {status: unverified}
  gb200:
    title: NVFP4
    hardware: GB200
    recipe: omni-clevr-1n8g
    overrides: [train.steps=12, cluster.gpu=GB200, train.precision=nvfp4, train.emulate_precision=false]
    note: Add your cluster with `--set`, such as `--set cluster.runtime=slurm`. These hosts are Arm, so build
      the image on one.
    items:
      convert: {status: unverified}
      round_trip: {status: unverified}
      forward_parity: {status: unverified}
      train: {status: unverified}
      resume: {status: unverified}
      evaluate: {status: unverified}
      serve: {status: unverified}
  gb200-32k:
    title: NVFP4, 32K context
    hardware: GB200
    recipe: omni-mmpr-32k-4n8g
    overrides: [train.steps=12, cluster.gpu=GB200, train.precision=nvfp4, train.emulate_precision=false]
    note: Add your cluster with `--set`, such as `--set cluster.runtime=slurm`. These hosts are Arm, so build
      the image on one.
    items:
      long_context: {status: unverified}
  hybridep:
    title: Flex dispatch with HybridEP
    hardware: GB200
    recipe: omni-clevr-1n8g
    overrides: [train.steps=12, cluster.gpu=GB200, train.dispatcher=hybridep, 'cluster.image=omnigrpo:cuda-deepep']
    note: Add your cluster with `--set`, such as `--set cluster.runtime=slurm`. These hosts are Arm, so build
      the image on one.
    items:
      train: {status: unverified}
