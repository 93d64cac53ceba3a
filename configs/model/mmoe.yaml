_target_: recsys.models.MMoE
