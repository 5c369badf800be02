# `omnigrpo cards fill` rewrites this file from a real run. docs/development.md has the format.
format_version: 1
title: Qwen3-VL-8B
model: Qwen/Qwen3-VL-8B-Instruct
summary: Only random models of this family have run, tiny ones and one of the 2B model's shape.
setups:
  geo3k:
    title: Geometry3K, 8 GPUs
    hardware: H100
    recipe: qwen3-vl-8b-geo3k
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
