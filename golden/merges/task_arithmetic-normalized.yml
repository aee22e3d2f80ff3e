merge_method: task_arithmetic
models:
- model: a
  parameters: {weight: 0.7}
- model: b
  parameters: {weight: 0.4}
- model: c
  parameters: {weight: -0.15}
base_model: base
parameters: {normalize: true}
dtype: float32
