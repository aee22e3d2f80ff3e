merge_method: linear
models:
- model: a
  parameters: {weight: 0.7}
- model: b
  parameters: {weight: 0.4}
- model: c
  parameters: {weight: -0.15}
dtype: float32
