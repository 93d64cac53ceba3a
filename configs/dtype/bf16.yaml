# Weights and optimizer state in 16 bits, rounded stochastically.
weights: bf16
state: bf16
