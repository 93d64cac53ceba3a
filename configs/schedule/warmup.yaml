_target_: recsys.optim.Schedule
kind: constant
warmup_steps: 100
