merge_method: model_stock
models:
- {model: a}
- {model: b}
- {model: c}
base_model: base
dtype: float32
