# `omnigrpo cards fill` rewrites this file from a real run. docs/development.md has the format.
format_version: 1
title: Nemotron 3 Nano Omni 30B
model: nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16
summary: The released model. Each setup takes the first 12 steps of its recipe, which shows that it runs and how
  fast, not what it learns. The layouts of CLEVR and MMPR have run in small, with random weights and their ranks
  sharing one H200 on torch 2.11. That verifies no item here.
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
    overrides: ['model.source=random:omni-30b', model.revision=null, 'data.source=synthetic:counting', 'data.held_out={}',
      'rewards.weights={"omnigrpo.core.benchmarks.step_workload:scattered_reward": 1}', generation.max_new_tokens=128,
      train.steps=10, train.checkpoints.every=9, train.checkpoints.keep_best=0, train.validation.every=0, cluster.gpu=H100]
    library_only: true
    random_weights: true
    note: The weights are random and made on the GPU, and the rewards are arbitrary. It shows that the full model
      fits and steps, and nothing about the released weights.
    items:
      train:
        status: verified
        command: python -m omnigrpo.core.cards omni-30b lora-h100 --out record.json
        recipe: omni-clevr-lora-1g-e07ab75c
        commit: 2f65cc9fba262bd41a9835cd878968c07ade596c
        date: 2027-01-01
        model_revision: 963998d632c74d0a
        image: null
        software: torch 2.11.0, megatron-core 0.21.0, transformers 5.19.0, megatron generation
        device: NVIDIA H100 80GB HBM3
        gpus: 1
        metrics: {steps: 10, first_loss: -7.4506e-09, last_loss: -1.8626e-09, first_reward: 0.13911, last_reward: 0.17543,
          tmpe: 1.0228, step_seconds: 5.7286, tokens_per_step: 19869.0, tokens_per_s_per_gpu: 3468.3, tflops_per_gpu: 211.19,
          peak_gib: 69.407}
      resume:
        status: verified
        command: python -m omnigrpo.core.cards omni-30b lora-h100 --out record.json
        recipe: omni-clevr-lora-1g-e07ab75c
        commit: 2f65cc9fba262bd41a9835cd878968c07ade596c
        date: 2027-01-01
        model_revision: 963998d632c74d0a
        image: null
        software: torch 2.11.0, megatron-core 0.21.0, transformers 5.19.0, megatron generation
        device: NVIDIA H100 80GB HBM3
        gpus: 1
        metrics: {resumed_from: 9, compared_steps: 1, largest_difference: 1.4029e-06}
      evaluate:
        status: verified
        command: python -m omnigrpo.core.cards omni-30b lora-h100 --out record.json
        recipe: omni-clevr-lora-1g-e07ab75c
        commit: 2f65cc9fba262bd41a9835cd878968c07ade596c
        date: 2027-01-01
        model_revision: 963998d632c74d0a
        image: null
        software: torch 2.11.0, megatron-core 0.21.0, transformers 5.19.0, megatron generation
        device: NVIDIA H100 80GB HBM3
        gpus: 1
        metrics: {accuracy: 0, rows: 31}
  lora-h200:
    title: LoRA on one H200
    hardware: H200
    recipe: omni-clevr-lora-1g
    overrides: ['model.source=random:omni-30b', model.revision=null, 'data.source=synthetic:counting', 'data.held_out={}',
      'rewards.weights={"omnigrpo.core.benchmarks.step_workload:scattered_reward": 1}', generation.max_new_tokens=128,
      train.steps=10, train.checkpoints.every=9, train.checkpoints.keep_best=0, train.validation.every=0, cluster.gpu=H200]
    library_only: true
    random_weights: true
    note: The weights are random and made on the GPU, and the rewards are arbitrary. It shows that the full model
      fits and steps, and nothing about the released weights.
    items:
      train:
        status: verified
        command: python -m omnigrpo.core.cards omni-30b lora-h200 --out record.json
        recipe: omni-clevr-lora-1g-0906913e
        commit: 0e4ae4c1acfe26f26fe77267c9de3c60febe3000
        date: 2027-01-01
        model_revision: 963998d632c74d0a
        image: null
        software: torch 2.11.0, megatron-core 0.21.0, transformers 5.19.0, megatron generation
        device: NVIDIA H200
        gpus: 1
        metrics: {steps: 10, first_loss: -7.4506e-09, last_loss: -1.1176e-08, first_reward: 0.13911, last_reward: 0.1533,
          tmpe: 1.0229, step_seconds: 4.3124, tokens_per_step: 19880, tokens_per_s_per_gpu: 4609.9, tflops_per_gpu: 336.46,
          peak_gib: 91.579}
      resume:
        status: verified
        command: python -m omnigrpo.core.cards omni-30b lora-h200 --out record.json
        recipe: omni-clevr-lora-1g-0906913e
        commit: 0e4ae4c1acfe26f26fe77267c9de3c60febe3000
        date: 2027-01-01
        model_revision: 963998d632c74d0a
        image: null
        software: torch 2.11.0, megatron-core 0.21.0, transformers 5.19.0, megatron generation
        device: NVIDIA H200
        gpus: 1
        metrics: {resumed_from: 9, compared_steps: 1, largest_difference: 3.39e-06}
      evaluate:
        status: verified
        command: python -m omnigrpo.core.cards omni-30b lora-h200 --out record.json
        recipe: omni-clevr-lora-1g-0906913e
        commit: 0e4ae4c1acfe26f26fe77267c9de3c60febe3000
        date: 2027-01-01
        model_revision: 963998d632c74d0a
        image: null
        software: torch 2.11.0, megatron-core 0.21.0, transformers 5.19.0, megatron generation
        device: NVIDIA H200
        gpus: 1
        metrics: {accuracy: 0, rows: 31}
  fp8:
    title: FP8
    hardware: H100
    recipe: omni-clevr-1n8g
    overrides: [train.steps=12, train.precision=fp8, train.emulate_precision=false, train.watchdog.tmpe=1.4]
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
    overrides: [train.steps=12, cluster.gpu=B200, train.precision=mxfp8, train.emulate_precision=false, train.watchdog.tmpe=1.4]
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
    overrides: [train.steps=12, cluster.gpu=B200, train.precision=mxfp8, train.emulate_precision=false, train.watchdog.tmpe=1.4]
    note: Add your cluster with `--set`, such as `--set cluster.runtime=slurm`.
    items:
      long_context: {status: unverified}
  gb200:
    title: NVFP4
    hardware: GB200
    recipe: omni-clevr-1n8g
    overrides: [train.steps=12, cluster.gpu=GB200, train.precision=nvfp4, train.emulate_precision=false, train.watchdog.tmpe=3, train.mismatch.limit=6]
    note: Add your cluster with `--set`, such as `--set cluster.runtime=slurm`. These hosts are Arm, so build the
      image on one.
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
    overrides: [train.steps=12, cluster.gpu=GB200, train.precision=nvfp4, train.emulate_precision=false, train.watchdog.tmpe=3, train.mismatch.limit=6]
    note: Add your cluster with `--set`, such as `--set cluster.runtime=slurm`. These hosts are Arm, so build the
      image on one.
    items:
      long_context: {status: unverified}
  hybridep:
    title: Flex dispatch with HybridEP
    hardware: GB200
    recipe: omni-clevr-1n8g
    overrides: [train.steps=12, cluster.gpu=GB200, train.dispatcher=hybridep, 'cluster.image=omnigrpo:cuda-deepep']
    note: Add your cluster with `--set`, such as `--set cluster.runtime=slurm`. These hosts are Arm, so build the
      image on one.
    items:
      train: {status: unverified}
recipes:
  omni-clevr-lora-1g-0906913e:
    name: omni-clevr-lora-1g
    overrides: ['model.source=random:omni-30b', model.revision=null, 'data.source=synthetic:counting', 'data.held_out={}',
      'rewards.weights={"omnigrpo.core.benchmarks.step_workload:scattered_reward": 1}', generation.max_new_tokens=128,
      train.steps=10, train.checkpoints.every=9, train.checkpoints.keep_best=0, train.validation.every=0, cluster.gpu=H200]
    convergence:
      model.source: random:omni-30b
      model.revision: null
      model.hf_config: null
      model.context: 8192
      model.split_images: false
      model.min_pixels: null
      model.max_pixels: null
      model.thinking: null
      data.source: synthetic:counting
      data.mix: {}
      data.held_out: {}
      data.held_out_share: 0.1
      data.max_prompt_tokens: null
      data.text_only_rows: false
      data.unanswered_rows: false
      data.numbered_answers: auto
      data.columns.image: null
      data.columns.question: null
      data.columns.answer: null
      data.columns.response: null
      data.columns.options: null
      data.columns.question_type: null
      data.limits.faulty_share: null
      data.limits.megapixels: 64.0
      data.limits.image_mib: 64.0
      data.limits.row_kib: 1024
      data.limits.archive_gib: 256.0
      data.limits.archive_ratio: 200.0
      data.synthetic.seed: 0
      data.synthetic.images: 320
      data.synthetic.size: 512
      data.synthetic.max_objects: 6
      prompt.system: null
      prompt.template: null
      prompt.instruction: auto
      rewards.answer_format: tags
      rewards.think: true
      rewards.weights: {'omnigrpo.core.benchmarks.step_workload:scattered_reward': 1.0}
      rewards.accuracy: null
      rewards.timeout_s: 2.0
      rewards.iou.answers: pixels
      rewards.iou.responses: null
      rewards.iou.resized: null
      rewards.iou.answer_box: xyxy
      rewards.iou.threshold: 0.5
      rewards.iou.point_distance: 0.14
      rewards.judge.model: null
      rewards.judge.criteria: Give 1 if the response's final answer means the same as one of the reference answers.
        Give 0 if it differs, hedges or is missing.
      rewards.judge.max_tokens: 512
      generation.max_new_tokens: 128
      generation.temperature: 1.0
      generation.top_p: 1.0
      generation.top_k: 0
      generation.logprobs: processed
      generation.max_images: 2
      generation.overlap: false
      generation.max_staleness: 0
      generation.precision: auto
      sft.steps: 0
      sft.batch_size: 16
      sft.lr: null
      sft.schedule: constant
      sft.warmup_steps: 0
      train.steps: 10
      train.seed: 42
      train.first_row: 0
      train.prompts_per_step: 8
      train.group_size: 16
      train.updates_per_step: 1
      train.sampling_rounds: 1
      train.precision: bf16
      train.emulate_precision: false
      train.freeze: [router]
      train.lora.rank: 16
      train.lora.alpha: null
      train.lora.targets: [attention, mamba, mlp, shared_experts, experts]
      train.router_replay: auto
      train.loss.baseline: leave_one_out
      train.loss.scale_by_std: true
      train.loss.level: token
      train.loss.clip_low: 0.2
      train.loss.clip_high: 0.2
      train.loss.dual_clip: null
      train.loss.kl: 0.0
      train.loss.importance_cap: null
      train.loss.mask_truncated: false
      train.optimizer.lr: 1.0e-05
      train.optimizer.schedule: constant
      train.optimizer.decay_steps: null
      train.optimizer.decay_to: 0.0
      train.optimizer.warmup_steps: 10
      train.optimizer.warmup_from: 0.1
      train.optimizer.beta1: 0.9
      train.optimizer.beta2: 0.999
      train.optimizer.eps: 1.0e-08
      train.optimizer.weight_decay: 0.0
      train.optimizer.clip_grad: 1.0
      train.optimizer.state: compact
      train.mismatch.limit: 2.0
      train.mismatch.action: mask
      evaluate.metric: accuracy
      evaluate.max_rows: 1024
      evaluate.samples: 1
      evaluate.temperature: 0.0
      evaluate.seed: 0
  omni-clevr-lora-1g-e07ab75c:
    name: omni-clevr-lora-1g
    overrides: ['model.source=random:omni-30b', model.revision=null, 'data.source=synthetic:counting', 'data.held_out={}',
      'rewards.weights={"omnigrpo.core.benchmarks.step_workload:scattered_reward": 1}', generation.max_new_tokens=128,
      train.steps=10, train.checkpoints.every=9, train.checkpoints.keep_best=0, train.validation.every=0, cluster.gpu=H100]
    convergence:
      model.source: random:omni-30b
      model.revision: null
      model.hf_config: null
      model.context: 8192
      model.split_images: false
      model.min_pixels: null
      model.max_pixels: null
      model.thinking: null
      data.source: synthetic:counting
      data.mix: {}
      data.held_out: {}
      data.held_out_share: 0.1
      data.max_prompt_tokens: null
      data.text_only_rows: false
      data.unanswered_rows: false
      data.numbered_answers: auto
      data.columns.image: null
      data.columns.question: null
      data.columns.answer: null
      data.columns.response: null
      data.columns.options: null
      data.columns.question_type: null
      data.limits.faulty_share: null
      data.limits.megapixels: 64.0
      data.limits.image_mib: 64.0
      data.limits.row_kib: 1024
      data.limits.archive_gib: 256.0
      data.limits.archive_ratio: 200.0
      data.synthetic.seed: 0
      data.synthetic.images: 320
      data.synthetic.size: 512
      data.synthetic.max_objects: 6
      prompt.system: null
      prompt.template: null
      prompt.instruction: auto
      rewards.answer_format: tags
      rewards.think: true
      rewards.weights: {'omnigrpo.core.benchmarks.step_workload:scattered_reward': 1.0}
      rewards.accuracy: null
      rewards.timeout_s: 2.0
      rewards.iou.answers: pixels
      rewards.iou.responses: null
      rewards.iou.resized: null
      rewards.iou.answer_box: xyxy
      rewards.iou.threshold: 0.5
      rewards.iou.point_distance: 0.14
      rewards.judge.model: null
      rewards.judge.criteria: Give 1 if the response's final answer means the same as one of the reference answers.
        Give 0 if it differs, hedges or is missing.
      rewards.judge.max_tokens: 512
      generation.max_new_tokens: 128
      generation.temperature: 1.0
      generation.top_p: 1.0
      generation.top_k: 0
      generation.logprobs: processed
      generation.max_images: 2
      generation.overlap: false
      generation.max_staleness: 0
      generation.precision: auto
      sft.steps: 0
      sft.batch_size: 16
      sft.lr: null
      sft.schedule: constant
      sft.warmup_steps: 0
      train.steps: 10
      train.seed: 42
      train.first_row: 0
      train.prompts_per_step: 8
      train.group_size: 16
      train.updates_per_step: 1
      train.sampling_rounds: 1
      train.precision: bf16
      train.emulate_precision: false
      train.freeze: [router]
      train.lora.rank: 16
      train.lora.alpha: null
      train.lora.targets: [attention, mamba, mlp, shared_experts, experts]
      train.router_replay: auto
      train.loss.baseline: leave_one_out
      train.loss.scale_by_std: true
      train.loss.level: token
      train.loss.clip_low: 0.2
      train.loss.clip_high: 0.2
      train.loss.dual_clip: null
      train.loss.kl: 0.0
      train.loss.importance_cap: null
      train.loss.mask_truncated: false
      train.optimizer.lr: 1.0e-05
      train.optimizer.schedule: constant
      train.optimizer.decay_steps: null
      train.optimizer.decay_to: 0.0
      train.optimizer.warmup_steps: 10
      train.optimizer.warmup_from: 0.1
      train.optimizer.beta1: 0.9
      train.optimizer.beta2: 0.999
      train.optimizer.eps: 1.0e-08
      train.optimizer.weight_decay: 0.0
      train.optimizer.clip_grad: 1.0
      train.optimizer.state: compact
      train.mismatch.limit: 2.0
      train.mismatch.action: mask
      evaluate.metric: accuracy
      evaluate.max_rows: 1024
      evaluate.samples: 1
      evaluate.temperature: 0.0
      evaluate.seed: 0
