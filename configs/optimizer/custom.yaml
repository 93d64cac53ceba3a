# A subclass of recsys.optim.Rule: optimizer=custom optimizer._target_=my_module.MyRule
_target_: ???
