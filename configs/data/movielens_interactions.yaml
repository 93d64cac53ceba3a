# MovieLens for retrieval: every rating is an interaction, and each user's latest 20% test.
# With data.valid_fraction=0, all the earlier 80% train.
defaults:
  - movielens
  - _self_
label: null
label_at_least: null
ignore: [rating, time]
valid_fraction: 0.05
test_fraction: 0.2
min_count: 1
