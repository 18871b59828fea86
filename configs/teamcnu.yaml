# Zhang, Xu, Zhou and Guo 2021 (TeamCNU), the winner of RFIW 2021. docs/recipes.md lists the
# departures from the authors' code.
epochs: 80
max_steps: null
batch_size: 50 # 25 pairs
objective:
  name: teamcnu
  temperature: 0.08
sampler:
  name: kin-pairs
  steps_per_epoch: 50
optimizer:
  rate: 1.0e-4
  momentum: 0.9
  weight_decay: 0
  clip: null
schedule:
  warmup_steps: 0
  cooldown_steps: 0
  milestones: []
  factor: 1
augmentation:
  color_jitter: 0
  lighting: 0
validation:
  pairs: 10000
  fpr: null # the threshold with the best accuracy
  per_type: false
