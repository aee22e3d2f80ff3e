merge_method: nuslerp
models:
- model: a
  parameters: {weight: 0.7}
- model: b
  parameters: {weight: 0.4}
parameters: {nuslerp_flatten: false}
dtype: float32
