# Peng, Chang and Lai 2023 (KFC). It needs --attributes with the columns path,group.
# docs/recipes.md lists the departures from the authors' code.
extends: teamcnu
epochs: 100
objective:
  name: kfc
  temperature: 0.08
  reversal_weight: 1
sampler:
  steps_per_epoch: 600
