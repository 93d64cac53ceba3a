"""An export as a torch model. Nothing else in `serving` imports torch."""
