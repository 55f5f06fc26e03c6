# A click, the purchase that may follow it, and a watch time that is known for some rows, in one model.
output: ../runs/conversions
passes:
  days: 20240101+7
data:
  path: ../data/%Y%m%d/%H
  label:
    - click
    - {name: buy, given: click}     # learned and scored as P(buy | click)
    - {name: watched, optional: true, loss: squared, weight: 0.1}   # an empty cell is unknown
  dense: [price]
  sparse: [user, item, {name: tags, separator: "|"}]
model:
  name: mmoe            # or ple; or esmm, for the first two labels alone
