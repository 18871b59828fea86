# Su et al. 2023 (FaCoRNet). docs/recipes.md lists the departures from the authors' code.
extends: teamcnu
epochs: 50
batch_size: 100 # 50 pairs
objective:
  name: facornet
  temperature_divisor: 500
