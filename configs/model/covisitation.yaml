_target_: recsys.models.Covisitation
