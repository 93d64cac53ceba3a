# MovieLens (Harper and Konstan, 2015; GroupLens' own terms). Is a rating 4 or more?
# data.path=FOLDER reads another release, in the 100K, 1M or CSV layout.
_target_: recsys.data.MovieLens
folder: ml-latest-small
downloads:
  - url: https://files.grouplens.org/datasets/movielens/ml-latest-small.zip
label: rating
label_at_least: 4
user: user
item: movie
time: time
split: user_time
