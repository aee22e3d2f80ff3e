merge_method: nuslerp
models:
- model: a
  parameters: {weight: 0.7}
- model: b
  parameters: {weight: 0.4}
base_model: base
parameters: {nuslerp_flatten: false, nuslerp_row_wise: true}
dtype: float32
