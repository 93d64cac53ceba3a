_target_: recsys.optim.Ftrl
