merge_method: model_stock
models:
- {model: a}
- {model: b}
- {model: c}
base_model: base
parameters: {filter_wise: true}
dtype: float32
