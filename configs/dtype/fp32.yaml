# Weights and optimizer state in 32 bits.
weights: fp32
state: fp32
