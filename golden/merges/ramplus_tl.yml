merge_method: ramplus_tl
models:
- {model: a}
- {model: b}
- {model: c}
base_model: base
parameters: {epsilon: 0.15, r: 0.5, alpha: 3.0}
dtype: float32
