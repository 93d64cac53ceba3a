_target_: recsys.optim.PartialRowwiseLamb
