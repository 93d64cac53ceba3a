_target_: recsys.models.FM
