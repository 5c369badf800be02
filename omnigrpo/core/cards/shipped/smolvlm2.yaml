# `omnigrpo cards fill` rewrites this file from a real run. docs/development.md has the format.
format_version: 1
title: SmolVLM2-256M
model: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
summary: The real weights, on the quickstart's task.
setups:
  cpu:
    title: CPU
    hardware: CPU
    recipe: quickstart
    overrides: [model.source=HuggingFaceTB/SmolVLM2-256M-Video-Instruct, train.checkpoints.every=14]
    items:
      convert: {status: unverified}
      round_trip: {status: unverified}
      forward_parity: {status: unverified}
      train: {status: unverified}
      resume: {status: unverified}
      long_context: {status: unsupported, reason: 'The model has 8,192 positions.'}
      evaluate: {status: unverified}
      serve: {status: unverified}
