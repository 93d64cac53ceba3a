_target_: recsys.models.MLPEnsemble
