"""Random weights in the shapes of a Llama of 1.1 billion parameters, which take 2.2 GB."""

import torch

_HIDDEN, _INNER, _KEYS, _WORDS = 2048, 5632, 256, 32000
_LAYER = {
    **{f"self_attn.{name}_proj": (_HIDDEN, _HIDDEN) for name in "qo"},
    **{f"self_attn.{name}_proj": (_KEYS, _HIDDEN) for name in "kv"},
    **{f"mlp.{name}_proj": (_INNER, _HIDDEN) for name in ("gate", "up")},
    "mlp.down_proj": (_HIDDEN, _INNER),
    **{f"{name}_layernorm": (_HIDDEN,) for name in ("input", "post_attention")},
}
_SHAPES = {
    "model.embed_tokens": (_WORDS, _HIDDEN),
    **{f"model.layers.{at}.{name}": shape for at in range(22) for name, shape in _LAYER.items()},
    "model.norm": (_HIDDEN,),
    "lm_head": (_WORDS, _HIDDEN),
}

Weights = dict[str, torch.Tensor]


def draw() -> Weights:
    return {
        f"{name}.weight": torch.randn(shape, dtype=torch.bfloat16, device="cuda")
        for name, shape in _SHAPES.items()
    }


def size_of(weights: Weights) -> int:
    return sum(each.nbytes for each in weights.values())


def are_equal(first: Weights, second: Weights) -> bool:
    return first.keys() == second.keys() and all(
        torch.equal(first[name].cuda(), second[name].cuda()) for name in first
    )
