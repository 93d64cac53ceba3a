_target_: recsys.optim.Adagrad
