"""One cell as an id, a list, a number or a time."""
