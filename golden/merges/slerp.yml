merge_method: slerp
models:
- {model: a}
- {model: b}
base_model: a
parameters:
  t:
  - filter: self_attn
    value: [0, 0.4, 0.25, 1]
  - filter: mlp
    value: [1, 0.2]
  - {value: 0.5}
dtype: float32
