weights: fp32
state: fp32
