_target_: recsys.embedding.Constant
