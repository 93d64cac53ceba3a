"""What a trained model's metrics come to: their noise, by slice, beside another's, by feature."""
