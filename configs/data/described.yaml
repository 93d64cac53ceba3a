# Sizes without files, for `recsys plan`.
# As in: data=described data.tables.user.rows=100000000
_target_: recsys.config.DescribedData
tables: {}
