# Other keys, such as entity, name and tags, go to wandb.init.
_target_: lightning.pytorch.loggers.WandbLogger
project: qat
offline: false
group: null # null gives the runs of one sweep one group
