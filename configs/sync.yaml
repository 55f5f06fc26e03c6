# Reproducible to the bit on a given cluster, with or without restarts. It runs at the slowest worker's pace.
output: ../runs/sync
seed: 7
passes:
  days: 20240101+7
data:
  path: ../data/%Y%m%d/%H
  label: click
  dense: [price]
  sparse: [user, item, {name: tags, separator: "|"}]
train:
  strategy: sync        # one batch from each worker makes one update
  batch_size: 256       # for each worker, so an update covers 512 rows here
guard:
  action: stop          # after a broken pass end the run, and leave the decision to a person
cluster:
  workers: 2
