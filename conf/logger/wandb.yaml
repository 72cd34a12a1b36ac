# Weights & Biases, configured by the `wandb` keys.
wandb:
  _target_: pytorch_lightning.loggers.WandbLogger
