# Lightning's metrics.csv, in the run's `csv` directory.
csv:
  _target_: pytorch_lightning.loggers.CSVLogger
  name: csv
