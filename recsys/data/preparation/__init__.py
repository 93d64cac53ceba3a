"""From settings to a prepared data set."""
