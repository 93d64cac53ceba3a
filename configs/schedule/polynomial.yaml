_target_: recsys.optim.Schedule
kind: polynomial
