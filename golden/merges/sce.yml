merge_method: sce
models:
- {model: a}
- {model: b}
- {model: c}
base_model: base
parameters: {select_topk: 0.6}
dtype: float32
