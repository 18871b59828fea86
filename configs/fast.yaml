# No back-propagation: one pass of the network, then two projections in closed form.
projection:
  kin_shrinkage: 0.7
  total_shrinkage: 0.85
  power: 0.5
traits:
  blocks: 4
  size: 256
  shrinkage: 0.5
  power: 0.7
  weight: 0.85
shrink: true
correction:
  centres: 256
  weight: 0.55
validation:
  pairs: 10000
  fpr: 0.2
  per_type: false
