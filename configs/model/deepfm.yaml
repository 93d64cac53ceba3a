_target_: recsys.models.DeepFM
