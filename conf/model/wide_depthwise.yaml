_target_: qat.tasks.models.WideDepthwiseNet
