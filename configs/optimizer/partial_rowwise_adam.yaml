_target_: recsys.optim.PartialRowwiseAdam
