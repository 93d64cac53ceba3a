_target_: recsys.optim.Schedule
kind: plateau
gamma: 0.1
final: 0.001
