merge_method: nearswap
models:
- {model: a}
base_model: base
parameters: {t: 0.1}
dtype: float32
