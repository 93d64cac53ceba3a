_target_: recsys.optim.LarsSGD
