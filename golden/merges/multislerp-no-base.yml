merge_method: multislerp
models:
- model: a
  parameters: {weight: 0.7}
- model: b
  parameters: {weight: 0.4}
- model: c
  parameters: {weight: 0.2}
parameters: {normalize_weights: false}
dtype: float32
