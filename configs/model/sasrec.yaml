_target_: recsys.models.SASRec
