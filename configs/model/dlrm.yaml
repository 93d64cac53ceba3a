_target_: recsys.models.DLRM
