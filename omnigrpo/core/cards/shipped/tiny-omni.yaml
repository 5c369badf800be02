# `omnigrpo cards fill` rewrites this file from a real run. docs/development.md has the format.
format_version: 1
title: Tiny Omni
model: random:tiny-omni
summary: Omni's architecture with a few narrow layers of random weights. Its accuracy means nothing.
setups:
  cpu:
    title: TP2 EP2
    hardware: CPU
    recipe: smoke
    overrides: [train.steps=12]
    items:
      convert:
        status: verified
        command: omnigrpo convert random:tiny-omni --out checkpoint --recipe smoke --set train.steps=12 --set name=verify-tiny-omni
        recipe: smoke-3bb56ca9
        commit: 7affd70bf8de7491e25ccc20864b89eb06d9693d
        date: 2026-12-26
        model_revision: cadbdc0b81db3ca2
        image: null
        software: torch 2.13.0, megatron-core 0.21.0, transformers 5.19.0, vllm generation
        device: CPU
        gpus: 0
        metrics: {tensors: 119}
      round_trip:
        status: verified
        command: omnigrpo convert random:tiny-omni --out checkpoint --recipe smoke --set train.steps=12 --set name=verify-tiny-omni
          && omnigrpo export checkpoint --out model
        recipe: smoke-3bb56ca9
        commit: 7affd70bf8de7491e25ccc20864b89eb06d9693d
        date: 2026-12-26
        model_revision: cadbdc0b81db3ca2
        image: null
        software: torch 2.13.0, megatron-core 0.21.0, transformers 5.19.0, vllm generation
        device: CPU
        gpus: 0
        metrics: {equal_tensors: 119}
      forward_parity:
        status: verified
        command: omnigrpo convert random:tiny-omni --out checkpoint --recipe smoke --set train.steps=12 --set name=verify-tiny-omni
        recipe: smoke-3bb56ca9
        commit: 7affd70bf8de7491e25ccc20864b89eb06d9693d
        date: 2026-12-26
        model_revision: cadbdc0b81db3ca2
        image: null
        software: torch 2.13.0, megatron-core 0.21.0, transformers 5.19.0, vllm generation
        device: CPU
        gpus: 0
        metrics: {logprob_gap: 2.861e-06}
      train:
        status: verified
        command: omnigrpo train smoke --set train.steps=12 --set name=verify-tiny-omni
        recipe: smoke-3bb56ca9
        commit: 7affd70bf8de7491e25ccc20864b89eb06d9693d
        date: 2026-12-26
        model_revision: cadbdc0b81db3ca2
        image: null
        software: torch 2.13.0, megatron-core 0.21.0, transformers 5.19.0, vllm generation
        device: CPU
        gpus: 0
        metrics: {steps: 12, first_loss: 7.4506e-09, last_loss: 1.3039e-08, first_reward: 0.12194, last_reward: 0.18694,
          tmpe: 1.0, step_seconds: 1.0829, tokens_per_step: 455.9, tokens_per_s_per_gpu: 421.0, tflops_per_gpu: 0.0043521,
          peak_gib: 1.0285}
      resume:
        status: verified
        command: omnigrpo train smoke --set train.steps=12 --set name=verify-tiny-omni
        recipe: smoke-3bb56ca9
        commit: 7affd70bf8de7491e25ccc20864b89eb06d9693d
        date: 2026-12-26
        model_revision: cadbdc0b81db3ca2
        image: null
        software: torch 2.13.0, megatron-core 0.21.0, transformers 5.19.0, vllm generation
        device: CPU
        gpus: 0
        metrics: {resumed_from: 10, compared_steps: 2, largest_difference: 0}
      long_context: {status: unsupported, reason: 'With 288 tokens in its vocabulary, it draws the stop token long
          before 8,192.'}
      evaluate:
        status: verified
        command: omnigrpo evaluate smoke --set train.steps=12 --set name=verify-tiny-omni
        recipe: smoke-3bb56ca9
        commit: 7affd70bf8de7491e25ccc20864b89eb06d9693d
        date: 2026-12-26
        model_revision: cadbdc0b81db3ca2
        image: null
        software: torch 2.13.0, megatron-core 0.21.0, transformers 5.19.0, vllm generation
        device: CPU
        gpus: 0
        metrics: {accuracy: 0, rows: 3}
      serve: {status: unsupported, reason: 'On a CPU, plain vLLM has no kernel for Omni''s experts.'}
  library:
    title: Megatron generation, library only
    hardware: CPU
    recipe: smoke
    overrides: [generation.engine=megatron, train.steps=12, train.parallel.tp=1, train.parallel.ep=1, cluster.cpu_ranks=1]
    library_only: true
    items:
      convert:
        status: verified
        command: python -m omnigrpo.core.cards tiny-omni library --out record.json
        recipe: smoke-b0fa27ed
        commit: 66f6f9d5480173755efa1d5e86ab5071ac6082a9
        date: 2026-12-26
        model_revision: cadbdc0b81db3ca2
        image: null
        software: torch 2.13.0, megatron-core 0.21.0, transformers 5.19.0, megatron generation
        device: CPU
        gpus: 0
        metrics: {tensors: 119}
      round_trip:
        status: verified
        command: python -m omnigrpo.core.cards tiny-omni library --out record.json
        recipe: smoke-b0fa27ed
        commit: 66f6f9d5480173755efa1d5e86ab5071ac6082a9
        date: 2026-12-26
        model_revision: cadbdc0b81db3ca2
        image: null
        software: torch 2.13.0, megatron-core 0.21.0, transformers 5.19.0, megatron generation
        device: CPU
        gpus: 0
        metrics: {equal_tensors: 119}
      forward_parity:
        status: verified
        command: python -m omnigrpo.core.cards tiny-omni library --out record.json
        recipe: smoke-b0fa27ed
        commit: 66f6f9d5480173755efa1d5e86ab5071ac6082a9
        date: 2026-12-26
        model_revision: cadbdc0b81db3ca2
        image: null
        software: torch 2.13.0, megatron-core 0.21.0, transformers 5.19.0, megatron generation
        device: CPU
        gpus: 0
        metrics: {logprob_gap: 2.861e-06}
      train:
        status: verified
        command: python -m omnigrpo.core.cards tiny-omni library --out record.json
        recipe: smoke-b0fa27ed
        commit: 66f6f9d5480173755efa1d5e86ab5071ac6082a9
        date: 2026-12-26
        model_revision: cadbdc0b81db3ca2
        image: null
        software: torch 2.13.0, megatron-core 0.21.0, transformers 5.19.0, megatron generation
        device: CPU
        gpus: 0
        metrics: {steps: 12, first_loss: -0.045317, last_loss: -7.4506e-09, first_reward: 0.13095, last_reward: 0.14967,
          tmpe: 1.0, step_seconds: 0.64424, tokens_per_step: 453.4, tokens_per_s_per_gpu: 703.78, tflops_per_gpu: 0.0058515,
          peak_gib: 1.0566}
      resume:
        status: verified
        command: python -m omnigrpo.core.cards tiny-omni library --out record.json
        recipe: smoke-b0fa27ed
        commit: 66f6f9d5480173755efa1d5e86ab5071ac6082a9
        date: 2026-12-26
        model_revision: cadbdc0b81db3ca2
        image: null
        software: torch 2.13.0, megatron-core 0.21.0, transformers 5.19.0, megatron generation
        device: CPU
        gpus: 0
        metrics: {resumed_from: 10, compared_steps: 2, largest_difference: 0}
      evaluate:
        status: verified
        command: python -m omnigrpo.core.cards tiny-omni library --out record.json
        recipe: smoke-b0fa27ed
        commit: 66f6f9d5480173755efa1d5e86ab5071ac6082a9
        date: 2026-12-26
        model_revision: cadbdc0b81db3ca2
        image: null
        software: torch 2.13.0, megatron-core 0.21.0, transformers 5.19.0, megatron generation
        device: CPU
        gpus: 0
        metrics: {accuracy: 0, rows: 3}
recipes:
  smoke-b0fa27ed:
    name: smoke
    overrides: [generation.engine=megatron, train.steps=12, train.parallel.tp=1, train.parallel.ep=1, cluster.cpu_ranks=1]
    convergence:
      model.source: random:tiny-omni
      model.revision: null
      model.hf_config: null
      model.context: 512
      model.split_images: false
      data.source: synthetic:counting
      data.mix: {}
      data.held_out: {}
      data.held_out_share: 0.25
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
      data.synthetic.images: 24
      data.synthetic.size: 32
      data.synthetic.max_objects: 6
      rewards.answer_format: bare
      rewards.think: false
      rewards.weights: {exact: 0.5, 'omnigrpo.core.rewards.examples:letter_share': 0.5}
      rewards.accuracy: null
      rewards.timeout_s: 2.0
      generation.max_new_tokens: 8
      generation.temperature: 1.0
      generation.top_p: 1.0
      generation.top_k: 0
      generation.logprobs: processed
      generation.overlap: false
      train.steps: 12
      train.seed: 42
      train.first_row: 0
      train.prompts_per_step: 4
      train.group_size: 4
      train.updates_per_step: 1
      train.sampling_rounds: 1
      train.precision: fp32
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
      train.optimizer.lr: 0.001
      train.optimizer.warmup_steps: 0
      train.optimizer.warmup_from: 0.1
      train.optimizer.beta1: 0.9
      train.optimizer.beta2: 0.999
      train.optimizer.eps: 1.0e-08
      train.optimizer.weight_decay: 0.0
      train.optimizer.clip_grad: 1.0
      train.optimizer.state: fp32
      train.mismatch.limit: 2.0
      train.mismatch.action: mask
      evaluate.max_rows: null
      evaluate.samples: 1
      evaluate.temperature: 0.0
      evaluate.seed: 0
  smoke-3bb56ca9:
    name: smoke
    overrides: [train.steps=12, name=verify-tiny-omni]
    convergence:
      model.source: random:tiny-omni
      model.revision: null
      model.hf_config: null
      model.context: 512
      model.split_images: false
      data.source: synthetic:counting
      data.mix: {}
      data.held_out: {}
      data.held_out_share: 0.25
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
      data.synthetic.images: 24
      data.synthetic.size: 32
      data.synthetic.max_objects: 6
      rewards.answer_format: bare
      rewards.think: false
      rewards.weights: {exact: 0.5, 'omnigrpo.core.rewards.examples:letter_share': 0.5}
      rewards.accuracy: null
      rewards.timeout_s: 2.0
      generation.max_new_tokens: 8
      generation.temperature: 1.0
      generation.top_p: 1.0
      generation.top_k: 0
      generation.logprobs: processed
      generation.overlap: false
      train.steps: 12
      train.seed: 42
      train.first_row: 0
      train.prompts_per_step: 4
      train.group_size: 4
      train.updates_per_step: 1
      train.sampling_rounds: 1
      train.precision: fp32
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
      train.optimizer.lr: 0.001
      train.optimizer.warmup_steps: 0
      train.optimizer.warmup_from: 0.1
      train.optimizer.beta1: 0.9
      train.optimizer.beta2: 0.999
      train.optimizer.eps: 1.0e-08
      train.optimizer.weight_decay: 0.0
      train.optimizer.clip_grad: 1.0
      train.optimizer.state: fp32
      train.mismatch.limit: 2.0
      train.mismatch.action: mask
      evaluate.max_rows: null
      evaluate.samples: 1
      evaluate.temperature: 0.0
      evaluate.seed: 0
