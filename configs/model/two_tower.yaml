_target_: recsys.models.TwoTower
