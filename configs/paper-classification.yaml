# Shadrikov 2020, "+classification": the family head takes the raw embedding.
extends: paper
objective:
  normalize: false
