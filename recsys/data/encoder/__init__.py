"""From raw values to rows. It is stored with each model."""
