_target_: qat.tasks.data.FashionMNIST
root: data/fashion-mnist
download: true
batch_size: 128
num_workers: 0
image_size: 28
augment: false
