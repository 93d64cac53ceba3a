"""Using a trained model on ranks: evaluating, predicting, recommending and writing exports."""
