_target_: recsys.embedding.KaimingNormal
