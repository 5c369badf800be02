# `omnigrpo cards fill` rewrites this file from a real run. docs/development.md has the format.
format_version: 1
title: Qwen3-235B-A22B
model: Qwen/Qwen3-235B-A22B
summary: Only random models of this family have run, a tiny one and a slice of Qwen3-30B-A3B.
setups:
  h100:
    title: bf16
    hardware: H100
    recipe: qwen3-235b-a22b-math
    overrides: [train.steps=12]
    items:
      convert: {status: unverified}
      round_trip: {status: unverified}
      forward_parity: {status: unverified}
      train: {status: unverified}
      resume: {status: unverified}
      long_context: {status: unverified}
      evaluate: {status: unverified}
      serve: {status: unverified}
  b200:
    title: MXFP8
    hardware: B200
    recipe: qwen3-235b-a22b-math
    overrides: [train.steps=12, cluster.gpu=B200, train.precision=mxfp8, train.watchdog.tmpe=1.4]
    items:
      convert: {status: unverified}
      round_trip: {status: unverified}
      forward_parity: {status: unverified}
      train: {status: unverified}
      resume: {status: unverified}
      long_context: {status: unverified}
      evaluate: {status: unverified}
      serve: {status: unverified}
  gb200:
    title: NVFP4
    hardware: GB200
    recipe: qwen3-235b-a22b-math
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
      serve: {status: unverified}
