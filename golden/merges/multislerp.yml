merge_method: multislerp
models:
- model: a
  parameters: {weight: 0.7}
- model: b
  parameters: {weight: 0.4}
- model: c
  parameters: {weight: 0.2}
base_model: base
dtype: float32
