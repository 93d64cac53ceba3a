_target_: recsys.embedding.Pretrained
path: ???
