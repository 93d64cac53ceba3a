_target_: recsys.optim.RowwiseRmsprop
