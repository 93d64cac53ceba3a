"""The search for a sharding plan that fits."""
