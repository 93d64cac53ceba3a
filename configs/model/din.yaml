_target_: recsys.models.DIN
