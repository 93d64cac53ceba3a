_target_: recsys.models.Trending
