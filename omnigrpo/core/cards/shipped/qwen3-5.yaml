# `omnigrpo cards fill` rewrites this file from a real run. docs/development.md has the format.
format_version: 1
title: Qwen3.5-35B-A3B
model: Qwen/Qwen3.5-35B-A3B
summary: Only random models of this family have run, and only tiny ones have taken GRPO steps.
setups:
  geo3k:
    title: Geometry3K, 8 GPUs
    hardware: H100
    recipe: qwen3.5-35b-a3b-geo3k
    overrides: [train.steps=12]
    items:
      convert: {status: unverified}
      round_trip: {status: unverified}
      forward_parity: {status: unverified}
      train: {status: unverified}
      resume: {status: unverified}
      long_context: {status: unsupported, reason: The recipe's context is 3072 tokens.}
      evaluate: {status: unverified}
      serve: {status: unverified}
