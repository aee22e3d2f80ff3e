merge_method: arcee_fusion
models:
- {model: a}
base_model: base
dtype: float32
