# Vectors of users and of items, for a nearest-neighbour index. To write those of a catalogue:
#   ps-trainer embed ../runs/retrieval items.parquet --tower item --out vectors.parquet
output: ../runs/retrieval
passes:
  days: 20240101+7
data:
  path: ../data/%Y%m%d/%H
  label: click          # a row with 1 is a query, and every row's item is a negative for the others
  dense: [price]
  sparse:
    - user
    - item              # with `init_from: items.parquet` it would start from pretrained vectors
    - {name: history, column: tags, separator: "|", table: item, pooling: mean}
embedding:
  decay: 0.97           # the counts that correct for popularity follow the last month
model:
  name: two_tower
  args:
    towers: {user: [user, history], item: [item, price]}
