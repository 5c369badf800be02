# Only a real run fills an item, and it rewrites this file. docs/cards.md has the format.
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
    overrides: [generation.engine=megatron]
    library_only: true
    note: It needs 25 GB of disk.
    items:
      convert: {status: unverified}
      round_trip: {status: unverified}
      forward_parity: {status: unverified}
      train: {status: unverified}
      evaluate: {status: unverified}
  hopper-resume:
    title: Frozen language model, library only
    hardware: Hopper
    recipe: omni-slice
    overrides: [generation.engine=megatron, train.steps=3, train.checkpoints.every=2, 'train.freeze=[router, language_model]']
    library_only: true
    note: Only the tower and projector are trained, so that it needs 35 GB of disk and not 70.
    items:
      resume: {status: unverified}
  hopper-fp8:
    title: FP8, library only
    hardware: Hopper
    recipe: omni-slice
    overrides: [generation.engine=megatron, train.precision=fp8, train.emulate_precision=false]
    library_only: true
    items:
      train: {status: unverified}
  hopper-long:
    title: Long completions, library only
    hardware: Hopper
    recipe: omni-slice
    overrides: [generation.engine=megatron, model.context=32768, generation.max_new_tokens=16384, train.steps=10,
      train.prompts_per_step=1, train.group_size=4, train.recompute=true]
    library_only: true
    items:
      long_context: {status: unverified}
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
