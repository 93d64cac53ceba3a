_target_: recsys.models.LogisticRegression
