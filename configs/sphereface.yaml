# Dahan and Keller's first step: SphereFace on a directory of identities, such as CASIA-WebFace.
extends: unified-paper
objective:
  name: sphere
sampler:
  name: shuffle
restore_batch_norm: false
optimizer:
  rate: 1.0e-2
  weight_decay: 5.0e-4
schedule:
  warmup_steps: 20
  milestones: [15, 25]
  plateau: null
validation:
  per_type: false
