_target_: recsys.optim.SGD
