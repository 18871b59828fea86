# Dahan and Keller 2020, unrestricted protocol, shortened for a CPU.
extends: unified-paper
epochs: 3
objective:
  alpha: 3
sampler:
  pairs_per_epoch: 8000
tail:
  blocks: 1
  views: 2
schedule:
  cooldown_steps: 100
  scale_to_fit: true
