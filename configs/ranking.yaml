# Orders the rows of each request. Reading is fastest if they follow each other in the files.
output: ../runs/ranking
passes:
  days: 20240101+7
data:
  path: ../data/%Y%m%d/%H
  label: click
  group: request        # metrics gain gauc, ndcg and mrr
  dense: [price]
  sparse: [user, item, {name: tags, separator: "|"}]
train:
  loss:
    - softmax                       # or pairwise
    - {name: logloss, weight: 0.3}  # keeps the scores close to click rates
