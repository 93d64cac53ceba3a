_target_: recsys.models.FinalMLP
