_target_: recsys.models.EASE
