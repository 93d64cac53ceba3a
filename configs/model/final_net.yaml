_target_: recsys.models.FinalNet
