merge_method: linear
parameters:
  weight: [0.2, 0.9]
  normalize: false
slices:
- sources:
  - model: a
    layer_range: [0, 2]
  - model: b
    layer_range: [1, 3]
    parameters: {weight: 0.3}
- sources:
  - model: c
    layer_range: [2, 3]
  - model: a
    layer_range: [0, 1]
  parameters: {weight: 0.6}
dtype: float32
