_target_: recsys.embedding.XavierNormal
