_target_: recsys.optim.EnsembleRowwiseAdagrad
