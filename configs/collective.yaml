# For a large dense net: it stays on the workers, which average its gradients by all-reduce.
output: ../runs/collective
passes:
  days: 20240101+7
data:
  path: ../data/%Y%m%d/%H
  label: click
  dense: [price]
  sparse: [user, item, {name: tags, separator: "|"}]
model:
  args: {hidden: [512, 256]}
train:
  strategy: collective  # the updates are those of sync
  batch_size: 256       # for each worker
  device: auto          # gloo on CPUs, and NCCL where each worker has a GPU of its own
cluster:
  workers: 2
