merge_method: passthrough
slices:
- sources:
  - model: a
    layer_range: [0, 2]
- sources:
  - model: b
    layer_range: [1, 3]
    parameters:
      scale:
      - {filter: o_proj, value: 0.5}
      - filter: down_proj
        value: [0.3, 0.7]
      - {value: 1}
- sources:
  - model: c
    layer_range: [2, 3]
dtype: float32
