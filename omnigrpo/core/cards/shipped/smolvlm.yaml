# `omnigrpo cards fill` rewrites this file from a real run. docs/development.md has the format.
format_version: 1
title: SmolVLM-256M
model: HuggingFaceTB/SmolVLM-256M-Instruct
summary: The quickstart's model, with its real weights.
setups:
  cpu:
    title: CPU
    hardware: CPU
    recipe: quickstart
    overrides: [train.checkpoints.every=14]
    items:
      convert:
        status: verified
        command: omnigrpo convert HuggingFaceTB/SmolVLM-256M-Instruct --out checkpoint --recipe quickstart --set
          train.checkpoints.every=14 --set name=verify-smolvlm
        recipe: quickstart-6f57c0f2
        commit: 7affd70bf8de7491e25ccc20864b89eb06d9693d
        date: 2026-12-26
        model_revision: d039ab0d4b9311b617e8ffec1d06c8464364aeb3
        image: null
        software: torch 2.13.0, megatron-core 0.21.0, transformers 5.19.0, vllm generation
        device: CPU
        gpus: 0
        metrics: {tensors: 471}
      round_trip:
        status: verified
        command: omnigrpo convert HuggingFaceTB/SmolVLM-256M-Instruct --out checkpoint --recipe quickstart --set
          train.checkpoints.every=14 --set name=verify-smolvlm && omnigrpo export checkpoint --out model
        recipe: quickstart-6f57c0f2
        commit: 7affd70bf8de7491e25ccc20864b89eb06d9693d
        date: 2026-12-26
        model_revision: d039ab0d4b9311b617e8ffec1d06c8464364aeb3
        image: null
        software: torch 2.13.0, megatron-core 0.21.0, transformers 5.19.0, vllm generation
        device: CPU
        gpus: 0
        metrics: {equal_tensors: 471}
      forward_parity:
        status: verified
        command: omnigrpo convert HuggingFaceTB/SmolVLM-256M-Instruct --out checkpoint --recipe quickstart --set
          train.checkpoints.every=14 --set name=verify-smolvlm
        recipe: quickstart-6f57c0f2
        commit: 7affd70bf8de7491e25ccc20864b89eb06d9693d
        date: 2026-12-26
        model_revision: d039ab0d4b9311b617e8ffec1d06c8464364aeb3
        image: null
        software: torch 2.13.0, megatron-core 0.21.0, transformers 5.19.0, vllm generation
        device: CPU
        gpus: 0
        metrics: {logprob_gap: 1.6332e-05}
      train:
        status: verified
        command: omnigrpo train quickstart --set train.checkpoints.every=14 --set name=verify-smolvlm
        recipe: quickstart-6f57c0f2
        commit: 7affd70bf8de7491e25ccc20864b89eb06d9693d
        date: 2026-12-26
        model_revision: d039ab0d4b9311b617e8ffec1d06c8464364aeb3
        image: null
        software: torch 2.13.0, megatron-core 0.21.0, transformers 5.19.0, vllm generation
        device: CPU
        gpus: 0
        metrics: {steps: 16, first_loss: 0.0062506, last_loss: 0.013056, first_reward: 0.64844, last_reward: 0.90625,
          tmpe: 1.011, step_seconds: 36.774, tokens_per_step: 723, tokens_per_s_per_gpu: 19.661, tflops_per_gpu: 0.034111,
          peak_gib: 6.2612}
      resume:
        status: verified
        command: omnigrpo train quickstart --set train.checkpoints.every=14 --set name=verify-smolvlm
        recipe: quickstart-6f57c0f2
        commit: 7affd70bf8de7491e25ccc20864b89eb06d9693d
        date: 2026-12-26
        model_revision: d039ab0d4b9311b617e8ffec1d06c8464364aeb3
        image: null
        software: torch 2.13.0, megatron-core 0.21.0, transformers 5.19.0, vllm generation
        device: CPU
        gpus: 0
        metrics: {resumed_from: 14, compared_steps: 2, largest_difference: 0}
      long_context: {status: unsupported, reason: 'The model has 8,192 positions.'}
      evaluate:
        status: verified
        command: omnigrpo evaluate quickstart --set train.checkpoints.every=14 --set name=verify-smolvlm
        recipe: quickstart-6f57c0f2
        commit: 7affd70bf8de7491e25ccc20864b89eb06d9693d
        date: 2026-12-26
        model_revision: d039ab0d4b9311b617e8ffec1d06c8464364aeb3
        image: null
        software: torch 2.13.0, megatron-core 0.21.0, transformers 5.19.0, vllm generation
        device: CPU
        gpus: 0
        metrics: {accuracy: 0.52941, rows: 119}
      serve:
        status: verified
        command: omnigrpo convert HuggingFaceTB/SmolVLM-256M-Instruct --out checkpoint --recipe quickstart --set
          train.checkpoints.every=14 --set name=verify-smolvlm && omnigrpo export checkpoint --out model && vllm
          serve model
        recipe: quickstart-6f57c0f2
        commit: 7affd70bf8de7491e25ccc20864b89eb06d9693d
        date: 2026-12-26
        model_revision: d039ab0d4b9311b617e8ffec1d06c8464364aeb3
        image: null
        software: torch 2.13.0, megatron-core 0.21.0, transformers 5.19.0, vllm generation
        device: CPU
        gpus: 0
        metrics: {tokens: 8, tmpe: 1.0093}
  vllm-cuda:
    title: vLLM on CUDA
    hardware: Hopper
    recipe: quickstart
    overrides: [cluster.gpus_per_node=1, generation.engine=vllm, train.checkpoints.every=14]
    note: Other jobs shared the GPU of the recorded run, so its times say nothing of speed. Serving was tried, but that machine lacked a package that `vllm serve` needs.
    items:
      convert:
        status: verified
        command: omnigrpo convert HuggingFaceTB/SmolVLM-256M-Instruct --out checkpoint --recipe quickstart --set
          cluster.gpus_per_node=1 --set generation.engine=vllm --set train.checkpoints.every=14 --set name=verify-smolvlm
          --set cluster.share_gpus=true --set generation.gpu_memory_fraction=0.05
        recipe: quickstart-89140dd1
        commit: ed04b4890011df7bed8d372ad952c7af3c244990
        date: 2027-01-02
        model_revision: d039ab0d4b9311b617e8ffec1d06c8464364aeb3
        image: null
        software: torch 2.11.0, megatron-core 0.21.0, transformers 5.19.0, vllm generation
        device: NVIDIA H200
        gpus: 1
        metrics: {tensors: 471}
      round_trip:
        status: verified
        command: omnigrpo convert HuggingFaceTB/SmolVLM-256M-Instruct --out checkpoint --recipe quickstart --set
          cluster.gpus_per_node=1 --set generation.engine=vllm --set train.checkpoints.every=14 --set name=verify-smolvlm
          --set cluster.share_gpus=true --set generation.gpu_memory_fraction=0.05 && omnigrpo export checkpoint
          --out model
        recipe: quickstart-89140dd1
        commit: ed04b4890011df7bed8d372ad952c7af3c244990
        date: 2027-01-02
        model_revision: d039ab0d4b9311b617e8ffec1d06c8464364aeb3
        image: null
        software: torch 2.11.0, megatron-core 0.21.0, transformers 5.19.0, vllm generation
        device: NVIDIA H200
        gpus: 1
        metrics: {equal_tensors: 471}
      forward_parity:
        status: verified
        command: omnigrpo convert HuggingFaceTB/SmolVLM-256M-Instruct --out checkpoint --recipe quickstart --set
          cluster.gpus_per_node=1 --set generation.engine=vllm --set train.checkpoints.every=14 --set name=verify-smolvlm
          --set cluster.share_gpus=true --set generation.gpu_memory_fraction=0.05
        recipe: quickstart-89140dd1
        commit: ed04b4890011df7bed8d372ad952c7af3c244990
        date: 2027-01-02
        model_revision: d039ab0d4b9311b617e8ffec1d06c8464364aeb3
        image: null
        software: torch 2.11.0, megatron-core 0.21.0, transformers 5.19.0, vllm generation
        device: NVIDIA H200
        gpus: 1
        metrics: {logprob_gap: 1.204e-05}
      train:
        status: verified
        command: omnigrpo train quickstart --set cluster.gpus_per_node=1 --set generation.engine=vllm --set train.checkpoints.every=14
          --set name=verify-smolvlm --set cluster.share_gpus=true --set generation.gpu_memory_fraction=0.05
        recipe: quickstart-89140dd1
        commit: ed04b4890011df7bed8d372ad952c7af3c244990
        date: 2027-01-02
        model_revision: d039ab0d4b9311b617e8ffec1d06c8464364aeb3
        image: null
        software: torch 2.11.0, megatron-core 0.21.0, transformers 5.19.0, vllm generation
        device: NVIDIA H200
        gpus: 1
        metrics: {steps: 16, first_loss: 0.024133, last_loss: -1.8626e-09, first_reward: 0.66406, last_reward: 0.97656,
          tmpe: 1.0111, step_seconds: 9.6925, tokens_per_step: 768.7, tokens_per_s_per_gpu: 79.309, tflops_per_gpu: 0.29355,
          peak_gib: 3.5993}
      resume:
        status: verified
        command: omnigrpo train quickstart --set cluster.gpus_per_node=1 --set generation.engine=vllm --set train.checkpoints.every=14
          --set name=verify-smolvlm --set cluster.share_gpus=true --set generation.gpu_memory_fraction=0.05
        recipe: quickstart-89140dd1
        commit: ed04b4890011df7bed8d372ad952c7af3c244990
        date: 2027-01-02
        model_revision: d039ab0d4b9311b617e8ffec1d06c8464364aeb3
        image: null
        software: torch 2.11.0, megatron-core 0.21.0, transformers 5.19.0, vllm generation
        device: NVIDIA H200
        gpus: 1
        metrics: {resumed_from: 14, compared_steps: 1, largest_difference: 0.0004097}
      long_context: {status: unsupported, reason: 'The model has 8,192 positions.'}
      evaluate:
        status: verified
        command: omnigrpo evaluate quickstart --set cluster.gpus_per_node=1 --set generation.engine=vllm --set train.checkpoints.every=14
          --set name=verify-smolvlm --set cluster.share_gpus=true --set generation.gpu_memory_fraction=0.05
        recipe: quickstart-89140dd1
        commit: ed04b4890011df7bed8d372ad952c7af3c244990
        date: 2027-01-02
        model_revision: d039ab0d4b9311b617e8ffec1d06c8464364aeb3
        image: null
        software: torch 2.11.0, megatron-core 0.21.0, transformers 5.19.0, vllm generation
        device: NVIDIA H200
        gpus: 1
        metrics: {accuracy: 0.52941, rows: 119}
      serve: {status: unverified}
recipes:
  quickstart-6f57c0f2:
    name: quickstart
    overrides: [train.checkpoints.every=14, name=verify-smolvlm]
    convergence:
      model.source: HuggingFaceTB/SmolVLM-256M-Instruct
      model.revision: null
      model.hf_config: null
      model.context: 512
      model.split_images: false
      data.source: synthetic:counting
      data.mix: {}
      data.held_out: {}
      data.held_out_share: 0.35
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
      data.synthetic.images: 320
      data.synthetic.size: 512
      data.synthetic.max_objects: 6
      rewards.answer_format: bare
      rewards.think: false
      rewards.weights: {exact: 1.0}
      rewards.accuracy: null
      rewards.timeout_s: 2.0
      generation.max_new_tokens: 8
      generation.temperature: 1.5
      generation.top_p: 1.0
      generation.top_k: 0
      generation.logprobs: processed
      generation.overlap: false
      train.steps: 16
      train.seed: 42
      train.first_row: 0
      train.prompts_per_step: 8
      train.group_size: 16
      train.updates_per_step: 1
      train.sampling_rounds: 1
      train.precision: auto
      train.freeze: [tower]
      train.loss.baseline: group
      train.loss.scale_by_std: true
      train.loss.level: token
      train.loss.clip_low: 0.2
      train.loss.clip_high: 0.2
      train.loss.dual_clip: null
      train.loss.kl: 0.0
      train.loss.importance_cap: null
      train.loss.mask_truncated: false
      train.optimizer.lr: 1.5e-05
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
  quickstart-89140dd1:
    name: quickstart
    overrides: [cluster.gpus_per_node=1, generation.engine=vllm, train.checkpoints.every=14, name=verify-smolvlm,
      cluster.share_gpus=true, generation.gpu_memory_fraction=0.05]
    convergence:
      model.source: HuggingFaceTB/SmolVLM-256M-Instruct
      model.revision: null
      model.hf_config: null
      model.context: 512
      model.split_images: false
      model.min_pixels: null
      model.max_pixels: null
      model.thinking: null
      data.source: synthetic:counting
      data.mix: {}
      data.held_out: {}
      data.held_out_share: 0.35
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
      rewards.answer_format: bare
      rewards.think: false
      rewards.weights: {exact: 1.0}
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
      generation.max_new_tokens: 8
      generation.temperature: 1.5
      generation.top_p: 1.0
      generation.top_k: 0
      generation.logprobs: processed
      generation.max_images: 8
      generation.overlap: false
      generation.max_staleness: 0
      generation.precision: auto
      sft.steps: 0
      sft.batch_size: 16
      sft.lr: null
      sft.schedule: constant
      sft.warmup_steps: 0
      train.steps: 16
      train.seed: 42
      train.first_row: 0
      train.prompts_per_step: 8
      train.group_size: 16
      train.updates_per_step: 1
      train.sampling_rounds: 1
      train.precision: auto
      train.emulate_precision: false
      train.freeze: [tower]
      train.lora: null
      train.router_replay: false
      train.loss.baseline: group
      train.loss.scale_by_std: true
      train.loss.level: token
      train.loss.clip_low: 0.2
      train.loss.clip_high: 0.2
      train.loss.dual_clip: null
      train.loss.kl: 0.0
      train.loss.importance_cap: null
      train.loss.mask_truncated: false
      train.optimizer.lr: 1.5e-05
      train.optimizer.schedule: constant
      train.optimizer.decay_steps: null
      train.optimizer.decay_to: 0.0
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
      evaluate.metric: accuracy
      evaluate.max_rows: null
      evaluate.samples: 1
      evaluate.temperature: 0.0
      evaluate.seed: 0
