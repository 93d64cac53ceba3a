# Sizes without files, for `recsys plan`: data=described data.tables.user.rows=100000000
_target_: recsys.config.DescribedData
tables: {}
