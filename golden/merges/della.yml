merge_method: della
models:
- model: a
  parameters: {weight: 0.7, density: 0.3}
- model: b
  parameters: {weight: 0.4, density: 0.55}
- model: c
  parameters: {weight: 0.2, density: 0.8}
base_model: base
dtype: float32
