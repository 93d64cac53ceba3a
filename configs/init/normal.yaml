_target_: recsys.embedding.Normal
