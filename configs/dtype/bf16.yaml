weights: bf16
state: bf16
