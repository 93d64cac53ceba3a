_target_: recsys.embedding.KaimingUniform
