_target_: recsys.models.HSTU
