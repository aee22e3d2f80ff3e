merge_method: ram
models:
- {model: a}
- {model: b}
- {model: c}
base_model: base
parameters: {epsilon: 0.1}
dtype: float32
