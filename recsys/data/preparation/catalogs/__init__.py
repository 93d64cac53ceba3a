"""What is known of each user and item: their events and their latest values."""
