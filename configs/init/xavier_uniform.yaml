_target_: recsys.embedding.XavierUniform
