"""`recsys serve`: an export behind HTTP. `running` starts it, and `app` lists its routes."""
