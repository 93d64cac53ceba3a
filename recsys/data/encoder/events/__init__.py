"""What is known of users and items at a moment: histories, counters and latest values."""
