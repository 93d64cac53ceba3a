# @package _global_
# DCN-V2 on Adult, with slower tables than the default.
defaults:
  - override /data: adult
  - _self_

optimizer: {lr: 0.02}
