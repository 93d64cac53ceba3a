# Amazon Toys and Games, 5-core, under the protocol of the next-item papers: recall@10 is their HR@10.
# McAuley et al., 2015, as prepared by Zhou et al., CIKM 2020. data.path takes another file of this form.
_target_: recsys.data.PublicSet
folder: amazon-toys
path: Toys_and_Games.txt
downloads:
  - url: https://raw.githubusercontent.com/RUCAIBox/CIKM2020-S3Rec/master/data/Toys_and_Games.txt
    sha256: 176c680c688d497598c4a89a03b402c0fe78d795e5db335c2e78dd5f2d778a3f
format: sequences
split: leave_one_out
min_count: 1
