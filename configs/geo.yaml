# For a slow network or a large dense net: workers train their own copies and seldom talk to the servers.
output: ../runs/geo
passes:
  days: 20240101+7
data:
  path: ../data/%Y%m%d/%H
  label: click
  dense: [price]
  sparse: [user, item, {name: tags, separator: "|"}]
model:
  args: {hidden: [400, 400, 400]}
train:
  strategy: geo
  push_num: 100         # local steps between two pushes
cluster:
  workers: 2
