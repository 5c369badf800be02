# Gives Ray the machine's GPUs. Use it after compose.yaml, with OMNIGRPO_IMAGE=omnigrpo:cuda.
services:
  ray:
    ulimits: {memlock: -1}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
