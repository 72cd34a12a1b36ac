"""The `logger` group. The modules `wandb_state` and `wandb_session` import neither torch nor Lightning."""
