# Your LightningDataModule. Other keys go to its constructor.
_target_: ???
