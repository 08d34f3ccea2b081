_target_: qat.tasks.image_folder.ImageFolder
root: ???
batch_size: 64
num_workers: 2
image_size: 224
augment: true
verify: true # decode every image once before training
