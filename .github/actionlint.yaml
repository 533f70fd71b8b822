self-hosted-runner:
  labels: [gpu]
config-variables: [PEERSWEEP_CUDA, PEERSWEEP_GPUS]
