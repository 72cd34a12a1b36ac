# Arguments of Lightning's Trainer. One that is not listed here can be set too, such as trainer.deterministic=true.
fast_dev_run: false
profiler: null
log_every_n_steps: 50
