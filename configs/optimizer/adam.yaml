_target_: recsys.optim.Adam
