# Conversions that come days late. The stream logs each row at once with buy = 0, and again with 1 when it converts.
output: ../runs/late_conversions
passes:
  days: 20240101+7
data:
  path: ../data/%Y%m%d/%H
  label: buy
  dense: [price]
  sparse: [user, item, {name: tags, separator: "|"}]
train:
  loss: fake_negative   # so that scores estimate the true rate, and not the stream's
