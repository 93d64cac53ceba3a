# Your own subclass of recsys.models.Model; its arguments are the other keys.
_target_: ???
