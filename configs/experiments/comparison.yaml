# The pretrained network, `best` and `teamcnu`: cross-fitted on FIW's validation families, and
# transferred from FIW to both KinFaceW sets.
model: sface
data:
  FIW: {train: aligned/train, val: aligned/val, val_pairs: FIW/val-pairs.csv}
  KinFaceW-I: {dataset: KinFaceW-I, trained_on: FIW}
  KinFaceW-II: {dataset: KinFaceW-II, trained_on: FIW}
seeds: [0, 1, 2]
methods:
  pretrained: {}
  best: {recipe: best}
  # Shortened for a CPU: only the output layer trains. With a GPU, remove `set`.
  teamcnu: {recipe: teamcnu, set: {tail.blocks: 1, epochs: 10}}
