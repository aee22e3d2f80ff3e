merge_method: karcher
models:
- {model: a}
- {model: b}
- {model: c}
dtype: float32
