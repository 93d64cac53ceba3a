_target_: recsys.models.WideAndDeep
