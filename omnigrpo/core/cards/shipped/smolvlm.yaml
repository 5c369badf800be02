# Only a real run fills an item, and it rewrites this file. docs/cards.md has the format.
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
      convert: {status: unverified}
      round_trip: {status: unverified}
      forward_parity: {status: unverified}
      train: {status: unverified}
      resume: {status: unverified}
      long_context: {status: unsupported, reason: 'The model has 8,192 positions.'}
      evaluate: {status: unverified}
      serve: {status: unverified}
  vllm-cuda:
    title: vLLM on CUDA
    hardware: Hopper
    recipe: quickstart
    overrides: [cluster.gpus_per_node=1, generation.engine=vllm, train.checkpoints.every=14]
    items:
      convert: {status: unverified}
      round_trip: {status: unverified}
      forward_parity: {status: unverified}
      train: {status: unverified}
      resume: {status: unverified}
      long_context: {status: unsupported, reason: 'The model has 8,192 positions.'}
      evaluate: {status: unverified}
      serve: {status: unverified}
