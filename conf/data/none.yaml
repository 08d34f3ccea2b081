# The model's own train_dataloader, val_dataloader and test_dataloader give the data.
_target_: lightning.LightningDataModule
