# A torch.optim.Optimizer of your own.
_target_: ???
