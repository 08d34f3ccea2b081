_target_: qat.tasks.data.Digits
