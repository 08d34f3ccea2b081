# Your LightningModule, or a plain nn.Module to train as a classifier. Other keys go to its constructor.
_target_: ???
