_target_: qat.tasks.models.DepthwiseNet
