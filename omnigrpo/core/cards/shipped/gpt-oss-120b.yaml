# `omnigrpo cards fill` rewrites this file from a real run. docs/development.md has the format.
format_version: 1
title: GPT-OSS-120B
model: openai/gpt-oss-120b
summary: Only random models of this family have run, a tiny one and a slice at the real widths.
setups:
  h100:
    title: bf16
    hardware: H100
    recipe: gpt-oss-120b-math
    overrides: [train.steps=12]
    items:
      convert: {status: unverified}
      round_trip: {status: unverified}
      forward_parity: {status: unverified}
      train: {status: unverified}
      resume: {status: unverified}
      long_context: {status: unverified}
      evaluate: {status: unverified}
      serve: {status: unsupported, reason: "That check compares the prompt's tokens, and `vllm serve` does not make this model's with its chat template."}
  b200:
    title: MXFP8
    hardware: B200
    recipe: gpt-oss-120b-math
    overrides: [train.steps=12, cluster.gpu=B200, train.precision=mxfp8, train.watchdog.tmpe=1.4]
    items:
      convert: {status: unverified}
      round_trip: {status: unverified}
      forward_parity: {status: unverified}
      train: {status: unverified}
      resume: {status: unverified}
      long_context: {status: unverified}
      evaluate: {status: unverified}
      serve: {status: unsupported, reason: "That check compares the prompt's tokens, and `vllm serve` does not make this model's with its chat template."}
  gb200:
    title: NVFP4
    hardware: GB200
    recipe: gpt-oss-120b-math
    overrides: [train.steps=12, cluster.gpu=GB200, train.precision=nvfp4, train.watchdog.tmpe=3, train.mismatch.limit=6]
    note: These hosts are Arm, so build the image on one.
    items:
      convert: {status: unverified}
      round_trip: {status: unverified}
      forward_parity: {status: unverified}
      train: {status: unverified}
      resume: {status: unverified}
      long_context: {status: unverified}
      evaluate: {status: unverified}
      serve: {status: unsupported, reason: "That check compares the prompt's tokens, and `vllm serve` does not make this model's with its chat template."}
