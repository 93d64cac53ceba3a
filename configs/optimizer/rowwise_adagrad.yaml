_target_: recsys.optim.RowwiseAdagrad
