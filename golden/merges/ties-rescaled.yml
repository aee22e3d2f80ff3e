merge_method: ties
models:
- model: a
  parameters: {weight: 0.7, density: 0.3}
- model: b
  parameters: {weight: 0.4, density: 0.55}
- model: c
  parameters: {weight: 0.2, density: 0.8}
base_model: base
parameters:
  normalize: false
  rescale: true
  lambda: [0.5, 1.2]
dtype: float32
