_target_: recsys.models.DCNv2
