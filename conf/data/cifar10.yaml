_target_: qat.tasks.data.CIFAR10
root: data/cifar10
download: true
batch_size: 128
num_workers: 0
image_size: 32
augment: true
