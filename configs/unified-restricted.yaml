# Dahan and Keller 2020, restricted protocol: only the listed pairs, and a frozen backbone.
extends: unified
objective:
  identities: false
sampler:
  name: all-pairs
  pairs_per_epoch: 8000
tail:
  blocks: 0
  views: 1
