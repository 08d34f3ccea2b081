defaults:
  - _self_
  - precision: a8w8
  - target: onnx
  - model: wide_depthwise
  - data: digits
  - trainer: default
  - logger: csv
  - experiment: null

seed: 0

float:
  epochs: 15 # 0 keeps the model's initial or pretrained weights
  steps: null # a number of optimizer steps, instead of epochs
  lr: null # null keeps the module's own
  checkpoint: null # trained weights to start from, instead of float training

qat:
  epochs: 5
  steps: null
  lr: null # null is a tenth of the float rate

distill_only: false # QAT trains on the distillation loss, and reads no label
teacher: {} # in place of the float model: the keys of `model` that differ, as in teacher.name=, and teacher.checkpoint=

search: # widen tensors until calibration loses at most this much of the validation metric; 0.01 is a point of accuracy
  max_loss: null
  bits: [8, 16]

capture: auto # replay the QAT step from CUDA graphs; auto does that for the built-in models on a single GPU

metric: # null picks from what the module logs
  name: null
  mode: null # max or min

export: auto # auto (ONNX), null, a format such as pte, or a file name
export_options:
  verify: true # compare the file, in its runtime, with the trained model
  accelerator: null # the NPU of a pte file for target=arm, such as ethos-u55-128
  dynamic_axes: null # as in {input_ids:[0,1]}; null leaves the batch size free
report_batches: 4 # validation batches for the report and the output SQNR

ckpt_path: null # resume, or measure and export, from this checkpoint
from_run: null # the same from a run's folder, with that run's arguments
checkpoint_every_n_steps: null # besides the checkpoint after each epoch
cache_dir: outputs/cache # float models and finished sweep jobs; null reuses nothing

hydra:
  job:
    name: train
  callbacks:
    sweep:
      _target_: qat.tasks.sweep.SweepListener
  job_logging:
    formatters:
      plain:
        format: "%(message)s"
    handlers:
      console:
        formatter: plain
  help:
    template: |
      Train a model in float, calibrate it, train it quantized, then measure and export it.
      `qat-train` and `python train.py` are the same command.

      == Commands ==
      qat-train precision=a16w8
      qat-train model=resnet18 data=folder data.root=photos precision=a8w4 target=arm
      qat-train experiment=pretrained model.name=resnet18.a1_in1k data.root=photos
      qat-train -m precision=a16w16,a16w8,a16w4,a8w8,a8w4

      == Groups (group=option) ==
      $APP_CONFIG_GROUPS
      precision also takes any aNwM from 2 to 16 bits. precision and target also take a YAML file.

      == Settings (key=value) ==
      $CONFIG
