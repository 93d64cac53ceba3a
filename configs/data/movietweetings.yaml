# MovieTweetings 100K (Dooms, De Pessemier and Martens, CrowdRec 2013; MIT licence).
# Is a rating 8 or more? The earliest 80% of the rows train, the next 10% validate, the rest test.
_target_: recsys.data.PublicSet
folder: movietweetings
downloads:
  - url: https://raw.githubusercontent.com/sidooms/MovieTweetings/master/snapshots/100K/ratings.dat
    sha256: c0dd868c2632d10002ebc928ddc5345f33adeaa59eca52c2941c26a2c5e36fd6
  - url: https://raw.githubusercontent.com/sidooms/MovieTweetings/master/snapshots/100K/movies.dat
    sha256: e63fb84bc734e3c574f135634a40d3cbafab22b8f94f5fc0b80f80d1d2076efc
path: ratings.dat
columns: [user, movie, rating, time]
joins:
  - {path: movies.dat, key: movie, columns: [movie, title, genres]}
label: rating
label_at_least: 8
user: user
item: movie
time: time
split: time
infer: false
# A new movie is unlike the rare old ones, so it gets a row that never trained.
unknown_rate: 0
features:
  movie: {min_count: 1}
  genres: {kind: list, separator: "|", pooling: sum}
