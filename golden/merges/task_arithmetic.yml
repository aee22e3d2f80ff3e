merge_method: task_arithmetic
models:
- model: a
  parameters: {weight: 0.7}
- model: b
  parameters:
    weight:
    - filter: self_attn
      value: [0, 0.4, 0.25, 1]
    - filter: mlp
      value: [1, 0.2]
    - {value: 0.5}
- model: c
  parameters: {weight: -0.15}
base_model: base
parameters: {lambda: 0.9}
dtype: float32
