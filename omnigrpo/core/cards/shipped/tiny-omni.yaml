# Only a real run fills an item, and it rewrites this file. docs/cards.md has the format.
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
      convert: {status: unverified}
      round_trip: {status: unverified}
      forward_parity: {status: unverified}
      train: {status: unverified}
      resume: {status: unverified}
      long_context: {status: unsupported, reason: 'With 288 tokens in its vocabulary, it draws the stop token long
          before 8,192.'}
      evaluate: {status: unverified}
      serve: {status: unsupported, reason: 'On a CPU, plain vLLM has no kernel for Omni''s experts.'}
  library:
    title: Megatron generation, library only
    hardware: CPU
    recipe: smoke
    overrides: [generation.engine=megatron, train.steps=12, train.parallel.tp=1, train.parallel.ep=1, cluster.cpu_ranks=1]
    library_only: true
    items:
      convert: {status: unverified}
      round_trip: {status: unverified}
      forward_parity: {status: unverified}
      train: {status: unverified}
      resume: {status: unverified}
      evaluate: {status: unverified}
