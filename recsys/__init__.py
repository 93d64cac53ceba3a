"""Train recommendation models whose embedding tables are sharded over ranks."""
