# Your own log: data=file data.path=clicks.csv data.label=clicked
_target_: recsys.data.DataSettings
path: ???
