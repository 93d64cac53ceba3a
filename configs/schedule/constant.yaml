_target_: recsys.optim.Schedule
kind: constant
