# Arguments of lightning.Trainer. Any other that it takes works as trainer.KEY=VALUE too.
accelerator: auto
devices: 1
strategy: auto
precision: 32-true
log_every_n_steps: 10
num_sanity_val_steps: 0
