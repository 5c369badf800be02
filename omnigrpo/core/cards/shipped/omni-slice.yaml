# `omnigrpo cards fill` rewrites this file from a real run. docs/development.md has the format.
format_version: 1
title: Omni slice
model: random:omni-slice
summary: 'Omni''s real widths, vocabulary and tower, with 14 layers and 32 experts: 3.83 B random parameters. Its
  accuracy means nothing. Random weights magnify rounding, so its recipe raises `train.watchdog.tmpe` from 1.2 to
  1.5.'
setups:
  hopper:
    title: bf16, library only
    hardware: Hopper
    recipe: omni-slice
    overrides: [train.router_replay=false, generation.engine=megatron]
    library_only: true
    note: It needs 25 GB of disk.
    items:
      convert:
        status: verified
        command: python -m omnigrpo.core.cards omni-slice hopper --out record.json
        recipe: omni-slice-72d7af7a
        commit: 7f10e28f3f83c743c79584d886231609eacdfd01
        date: 2026-12-27
        model_revision: 30cb92414d66e999
        image: null
        software: torch 2.11.0, megatron-core 0.21.0, transformers 5.19.0, megatron generation
        device: NVIDIA H200
        gpus: 1
        metrics: {tensors: 871}
      round_trip:
        status: verified
        command: python -m omnigrpo.core.cards omni-slice hopper --out record.json
        recipe: omni-slice-72d7af7a
        commit: 7f10e28f3f83c743c79584d886231609eacdfd01
        date: 2026-12-27
        model_revision: 30cb92414d66e999
        image: null
        software: torch 2.11.0, megatron-core 0.21.0, transformers 5.19.0, megatron generation
        device: NVIDIA H200
        gpus: 1
        metrics: {equal_tensors: 871}
      forward_parity:
        status: verified
        command: python -m omnigrpo.core.cards omni-slice hopper --out record.json
        recipe: omni-slice-72d7af7a
        commit: 7f10e28f3f83c743c79584d886231609eacdfd01
        date: 2026-12-27
        model_revision: 30cb92414d66e999
        image: null
        software: torch 2.11.0, megatron-core 0.21.0, transformers 5.19.0, megatron generation
        device: NVIDIA H200
        gpus: 1
        metrics: {logprob_gap: 7.6294e-06}
      train:
        status: verified
        command: python -m omnigrpo.core.cards omni-slice hopper --out record.json
        recipe: omni-slice-72d7af7a
        commit: 7f10e28f3f83c743c79584d886231609eacdfd01
        date: 2026-12-27
        model_revision: 30cb92414d66e999
        image: null
        software: torch 2.11.0, megatron-core 0.21.0, transformers 5.19.0, megatron generation
        device: NVIDIA H200
        gpus: 1
        metrics: {steps: 12, first_loss: 0, last_loss: 1.8626e-09, first_reward: 0.058343, last_reward: 0.055926,
          tmpe: 1.1247, step_seconds: 1.6035, tokens_per_step: 28790.0, tokens_per_s_per_gpu: 17955.0, tflops_per_gpu: 352.16,
          peak_gib: 57.676}
      evaluate:
        status: verified
        command: python -m omnigrpo.core.cards omni-slice hopper --out record.json
        recipe: omni-slice-72d7af7a
        commit: 7f10e28f3f83c743c79584d886231609eacdfd01
        date: 2026-12-27
        model_revision: 30cb92414d66e999
        image: null
        software: torch 2.11.0, megatron-core 0.21.0, transformers 5.19.0, megatron generation
        device: NVIDIA H200
        gpus: 1
        metrics: {accuracy: 0, rows: 26}
  hopper-resume:
    title: Frozen language model, library only
    hardware: Hopper
    recipe: omni-slice
    overrides: [train.router_replay=false, generation.engine=megatron, train.steps=3, train.checkpoints.every=2, 'train.freeze=[router, language_model]']
    library_only: true
    note: Only the tower and projector are trained, so that it needs 35 GB of disk and not 70.
    items:
      resume:
        status: verified
        command: python -m omnigrpo.core.cards omni-slice hopper-resume --out record.json
        recipe: omni-slice-5210f458
        commit: fb18f35e9651e3baec692f244b02da408e709cb6
        date: 2026-12-27
        model_revision: 30cb92414d66e999
        image: null
        software: torch 2.11.0, megatron-core 0.21.0, transformers 5.19.0, megatron generation
        device: NVIDIA H100 80GB HBM3
        gpus: 1
        metrics: {resumed_from: 2, compared_steps: 1, largest_difference: 0.00011211}
  hopper-fp8:
    title: FP8, library only
    hardware: Hopper
    recipe: omni-slice
    overrides: [train.router_replay=false, generation.engine=megatron, train.precision=fp8, train.emulate_precision=false]
    library_only: true
    items:
      train:
        status: verified
        command: python -m omnigrpo.core.cards omni-slice hopper-fp8 --out record.json
        recipe: omni-slice-95859ffe
        commit: 7f10e28f3f83c743c79584d886231609eacdfd01
        date: 2026-12-27
        model_revision: 30cb92414d66e999
        image: null
        software: torch 2.11.0, megatron-core 0.21.0, transformers 5.19.0, megatron generation
        device: NVIDIA H200
        gpus: 1
        metrics: {steps: 12, first_loss: 0, last_loss: -0.00056585, first_reward: 0.058343, last_reward: 0.046582,
          tmpe: 1.3241, step_seconds: 1.5408, tokens_per_step: 29231.0, tokens_per_s_per_gpu: 18971.0, tflops_per_gpu: 388.88,
          peak_gib: 65.35}
  hopper-long:
    title: Long completions, library only
    hardware: Hopper
    recipe: omni-slice
    overrides: [train.router_replay=false, generation.engine=megatron, model.context=16384, generation.max_new_tokens=8448, train.steps=10,
      train.prompts_per_step=1, train.group_size=4, train.recompute=true]
    library_only: true
    items:
      long_context:
        status: verified
        command: python -m omnigrpo.core.cards omni-slice hopper-long --out record.json
        recipe: omni-slice-4e49c929
        commit: 7f10e28f3f83c743c79584d886231609eacdfd01
        date: 2026-12-27
        model_revision: 30cb92414d66e999
        image: null
        software: torch 2.11.0, megatron-core 0.21.0, transformers 5.19.0, megatron generation
        device: NVIDIA H200
        gpus: 1
        metrics: {steps: 10, first_loss: 0.21018, last_loss: 0, first_reward: 0.18226, last_reward: 0.13142, tmpe: 1.1306,
          step_seconds: 15.881, tokens_per_step: 32611.0, tokens_per_s_per_gpu: 2053.5, tflops_per_gpu: 262.59,
          peak_gib: 46.321, longest_tokens: 8783}
  vllm-cuda:
    title: vLLM on CUDA
    hardware: Hopper
    recipe: omni-slice
    overrides: [generation.engine=vllm]
    items:
      convert: {status: unverified}
      round_trip: {status: unverified}
      forward_parity: {status: unverified}
      train: {status: unverified}
      resume: {status: unverified}
      evaluate: {status: unverified}
      serve: {status: unverified}
recipes:
  omni-slice-5210f458:
    name: omni-slice
    overrides: [generation.engine=megatron, train.steps=3, train.checkpoints.every=2, 'train.freeze=[router, language_model]']
    convergence:
      model.source: random:omni-slice
      model.revision: null
      model.hf_config: null
      model.context: 1024
      model.split_images: false
      data.source: synthetic:counting
      data.mix: {}
      data.held_out: {}
      data.held_out_share: 0.2
      data.max_prompt_tokens: null
      data.text_only_rows: false
      data.columns.image: null
      data.columns.question: null
      data.columns.answer: null
      data.limits.faulty_share: null
      data.limits.megapixels: 64.0
      data.limits.image_mib: 64.0
      data.limits.row_kib: 1024
      data.limits.archive_gib: 256.0
      data.limits.archive_ratio: 200.0
      data.synthetic.seed: 0
      data.synthetic.images: 128
      data.synthetic.size: 512
      data.synthetic.max_objects: 6
      rewards.answer_format: bare
      rewards.think: false
      rewards.weights: {exact: 0.5, 'omnigrpo.core.rewards.examples:letter_share': 0.5}
      rewards.accuracy: null
      rewards.timeout_s: 2.0
      generation.max_new_tokens: 256
      generation.temperature: 1.0
      generation.top_p: 1.0
      generation.top_k: 0
      generation.logprobs: processed
      generation.overlap: false
      train.steps: 3
      train.seed: 42
      train.first_row: 0
      train.prompts_per_step: 8
      train.group_size: 16
      train.updates_per_step: 1
      train.sampling_rounds: 1
      train.precision: bf16
      train.freeze: [router, language_model]
      train.loss.baseline: group
      train.loss.scale_by_std: true
      train.loss.level: token
      train.loss.clip_low: 0.2
      train.loss.clip_high: 0.2
      train.loss.dual_clip: null
      train.loss.kl: 0.0
      train.loss.importance_cap: null
      train.loss.mask_truncated: false
      train.optimizer.lr: 1.0e-06
      train.optimizer.warmup_steps: 0
      train.optimizer.warmup_from: 0.1
      train.optimizer.beta1: 0.9
      train.optimizer.beta2: 0.999
      train.optimizer.eps: 1.0e-08
      train.optimizer.weight_decay: 0.0
      train.optimizer.clip_grad: 1.0
      train.optimizer.state: compact
      train.mismatch.limit: 2.0
      train.mismatch.action: mask
      evaluate.max_rows: null
      evaluate.samples: 1
      evaluate.temperature: 0.0
      evaluate.seed: 0
  omni-slice-72d7af7a:
    name: omni-slice
    overrides: [generation.engine=megatron]
    convergence:
      model.source: random:omni-slice
      model.revision: null
      model.hf_config: null
      model.context: 1024
      model.split_images: false
      data.source: synthetic:counting
      data.mix: {}
      data.held_out: {}
      data.held_out_share: 0.2
      data.max_prompt_tokens: null
      data.text_only_rows: false
      data.columns.image: null
      data.columns.question: null
      data.columns.answer: null
      data.limits.faulty_share: null
      data.limits.megapixels: 64.0
      data.limits.image_mib: 64.0
      data.limits.row_kib: 1024
      data.limits.archive_gib: 256.0
      data.limits.archive_ratio: 200.0
      data.synthetic.seed: 0
      data.synthetic.images: 128
      data.synthetic.size: 512
      data.synthetic.max_objects: 6
      rewards.answer_format: bare
      rewards.think: false
      rewards.weights: {exact: 0.5, 'omnigrpo.core.rewards.examples:letter_share': 0.5}
      rewards.accuracy: null
      rewards.timeout_s: 2.0
      generation.max_new_tokens: 256
      generation.temperature: 1.0
      generation.top_p: 1.0
      generation.top_k: 0
      generation.logprobs: processed
      generation.max_images: 8
      generation.overlap: false
      train.steps: 12
      train.seed: 42
      train.first_row: 0
      train.prompts_per_step: 8
      train.group_size: 16
      train.updates_per_step: 1
      train.sampling_rounds: 1
      train.precision: bf16
      train.emulate_precision: false
      train.freeze: [router]
      train.loss.baseline: group
      train.loss.scale_by_std: true
      train.loss.level: token
      train.loss.clip_low: 0.2
      train.loss.clip_high: 0.2
      train.loss.dual_clip: null
      train.loss.kl: 0.0
      train.loss.importance_cap: null
      train.loss.mask_truncated: false
      train.optimizer.lr: 1.0e-06
      train.optimizer.warmup_steps: 0
      train.optimizer.warmup_from: 0.1
      train.optimizer.beta1: 0.9
      train.optimizer.beta2: 0.999
      train.optimizer.eps: 1.0e-08
      train.optimizer.weight_decay: 0.0
      train.optimizer.clip_grad: 1.0
      train.optimizer.state: compact
      train.mismatch.limit: 2.0
      train.mismatch.action: mask
      evaluate.max_rows: null
      evaluate.samples: 1
      evaluate.temperature: 0.0
      evaluate.seed: 0
  omni-slice-95859ffe:
    name: omni-slice
    overrides: [generation.engine=megatron, train.precision=fp8, train.emulate_precision=false]
    convergence:
      model.source: random:omni-slice
      model.revision: null
      model.hf_config: null
      model.context: 1024
      model.split_images: false
      data.source: synthetic:counting
      data.mix: {}
      data.held_out: {}
      data.held_out_share: 0.2
      data.max_prompt_tokens: null
      data.text_only_rows: false
      data.columns.image: null
      data.columns.question: null
      data.columns.answer: null
      data.limits.faulty_share: null
      data.limits.megapixels: 64.0
      data.limits.image_mib: 64.0
      data.limits.row_kib: 1024
      data.limits.archive_gib: 256.0
      data.limits.archive_ratio: 200.0
      data.synthetic.seed: 0
      data.synthetic.images: 128
      data.synthetic.size: 512
      data.synthetic.max_objects: 6
      rewards.answer_format: bare
      rewards.think: false
      rewards.weights: {exact: 0.5, 'omnigrpo.core.rewards.examples:letter_share': 0.5}
      rewards.accuracy: null
      rewards.timeout_s: 2.0
      generation.max_new_tokens: 256
      generation.temperature: 1.0
      generation.top_p: 1.0
      generation.top_k: 0
      generation.logprobs: processed
      generation.max_images: 8
      generation.overlap: false
      train.steps: 12
      train.seed: 42
      train.first_row: 0
      train.prompts_per_step: 8
      train.group_size: 16
      train.updates_per_step: 1
      train.sampling_rounds: 1
      train.precision: fp8
      train.emulate_precision: false
      train.freeze: [router]
      train.loss.baseline: group
      train.loss.scale_by_std: true
      train.loss.level: token
      train.loss.clip_low: 0.2
      train.loss.clip_high: 0.2
      train.loss.dual_clip: null
      train.loss.kl: 0.0
      train.loss.importance_cap: null
      train.loss.mask_truncated: false
      train.optimizer.lr: 1.0e-06
      train.optimizer.warmup_steps: 0
      train.optimizer.warmup_from: 0.1
      train.optimizer.beta1: 0.9
      train.optimizer.beta2: 0.999
      train.optimizer.eps: 1.0e-08
      train.optimizer.weight_decay: 0.0
      train.optimizer.clip_grad: 1.0
      train.optimizer.state: compact
      train.mismatch.limit: 2.0
      train.mismatch.action: mask
      evaluate.max_rows: null
      evaluate.samples: 1
      evaluate.temperature: 0.0
      evaluate.seed: 0
  omni-slice-4e49c929:
    name: omni-slice
    overrides: [generation.engine=megatron, model.context=16384, generation.max_new_tokens=8448, train.steps=10,
      train.prompts_per_step=1, train.group_size=4, train.recompute=true]
    convergence:
      model.source: random:omni-slice
      model.revision: null
      model.hf_config: null
      model.context: 16384
      model.split_images: false
      data.source: synthetic:counting
      data.mix: {}
      data.held_out: {}
      data.held_out_share: 0.2
      data.max_prompt_tokens: null
      data.text_only_rows: false
      data.columns.image: null
      data.columns.question: null
      data.columns.answer: null
      data.limits.faulty_share: null
      data.limits.megapixels: 64.0
      data.limits.image_mib: 64.0
      data.limits.row_kib: 1024
      data.limits.archive_gib: 256.0
      data.limits.archive_ratio: 200.0
      data.synthetic.seed: 0
      data.synthetic.images: 128
      data.synthetic.size: 512
      data.synthetic.max_objects: 6
      rewards.answer_format: bare
      rewards.think: false
      rewards.weights: {exact: 0.5, 'omnigrpo.core.rewards.examples:letter_share': 0.5}
      rewards.accuracy: null
      rewards.timeout_s: 2.0
      generation.max_new_tokens: 8448
      generation.temperature: 1.0
      generation.top_p: 1.0
      generation.top_k: 0
      generation.logprobs: processed
      generation.max_images: 8
      generation.overlap: false
      train.steps: 10
      train.seed: 42
      train.first_row: 0
      train.prompts_per_step: 1
      train.group_size: 4
      train.updates_per_step: 1
      train.sampling_rounds: 1
      train.precision: bf16
      train.emulate_precision: false
      train.freeze: [router]
      train.loss.baseline: group
      train.loss.scale_by_std: true
      train.loss.level: token
      train.loss.clip_low: 0.2
      train.loss.clip_high: 0.2
      train.loss.dual_clip: null
      train.loss.kl: 0.0
      train.loss.importance_cap: null
      train.loss.mask_truncated: false
      train.optimizer.lr: 1.0e-06
      train.optimizer.warmup_steps: 0
      train.optimizer.warmup_from: 0.1
      train.optimizer.beta1: 0.9
      train.optimizer.beta2: 0.999
      train.optimizer.eps: 1.0e-08
      train.optimizer.weight_decay: 0.0
      train.optimizer.clip_grad: 1.0
      train.optimizer.state: compact
      train.mismatch.limit: 2.0
      train.mismatch.action: mask
      evaluate.max_rows: null
      evaluate.samples: 1
      evaluate.temperature: 0.0
      evaluate.seed: 0
