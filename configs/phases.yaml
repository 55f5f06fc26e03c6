# Trains each pass twice, as PaddleRec's join and update phases do.
output: ../runs/phases
passes:
  days: 20240101+7
data:
  path: ../data/%Y%m%d/%H
  label: click
  dense: [price]
  sparse: [user, item, {name: tags, separator: "|"}]
train:
  phases:
    # The net learns from embeddings that have not seen these rows yet, as it will meet them in serving.
    - {name: join, freeze: [user, item, tags]}
    # Then the embeddings learn. A model of your own can keep a second net for this, by `batch.phase`.
    - {name: update, dense_lr: 0}
