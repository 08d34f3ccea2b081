defaults:
  - default
  - _self_

strategy: fsdp2 # Lightning's ModelParallelStrategy, with every process in the data-parallel group
devices: auto # every GPU, or two processes on a CPU
