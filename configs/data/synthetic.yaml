# A generated click log with a known best AUC. Needs no download.
_target_: recsys.data.Synthetic
rows: 100000
users: 2000
items: 500
