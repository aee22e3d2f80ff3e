merge_method: breadcrumbs
models:
- model: a
  parameters: {weight: 0.7, density: 0.3, gamma: 0.07}
- model: b
  parameters: {weight: 0.4, density: 0.55, gamma: 0.07}
- model: c
  parameters: {weight: 0.2, density: 0.8, gamma: 0.07}
base_model: base
dtype: float32
