# @package _global_
# Images without classes. A trained model learns from its float self, and is scored by its agreement with that.
data:
  _target_: qat.tasks.image_folder.UnlabelledImages
  root: ???
  batch_size: 32
  num_workers: 2
  augment: true
  verify: true

float:
  epochs: 0

distill_only: true
