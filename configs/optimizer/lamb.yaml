_target_: recsys.optim.Lamb
