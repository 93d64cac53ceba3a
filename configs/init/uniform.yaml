_target_: recsys.embedding.Uniform
