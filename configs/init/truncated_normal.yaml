_target_: recsys.embedding.TruncatedNormal
