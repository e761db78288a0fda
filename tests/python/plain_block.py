"""A transformer block as plain float64 arithmetic on a TransformerLayer's named parameters."""

import torch
import torch.nn.functional as F
from plain_attention import attend, rotate

HIDDEN, FFN, HEADS = 32, 48, 4


class PlainBlock:
    """Takes the layer's keyword arguments, and one sequence at a time: [tokens, HIDDEN]."""

    def __init__(self, layer, **options):
        self.parameters = {name: p.double() for name, p in layer.named_parameters()}
        self.option = options.get
        self.channels = options.get("kv_channels", HIDDEN // HEADS)
        self.groups = options.get("num_gqa_groups", HEADS)
        self.is_fused = options.get("fuse_qkv_params", False)

    def linear(self, x, prefix):
        return F.linear(x, self.parameters[prefix + "weight"], self.parameters.get(prefix + "bias"))

    def norm(self, x, prefix, kind=None):
        """With `kind`, that of a head."""
        eps, centered = (1e-6, False) if kind else (1e-5, self.option("zero_centered_gamma", False))
        kind = kind or self.option("normalization", "LayerNorm")
        if kind == "L2Normalization":
            return x / (x.square().sum(-1, keepdim=True) + eps).sqrt()
        x = x - x.mean(-1, keepdim=True) if kind == "LayerNorm" else x
        x = x / (x.square().mean(-1, keepdim=True) + eps).sqrt()
        return x * (self.parameters[prefix + "weight"] + centered) + self.parameters.get(prefix + "bias", 0)

    def project(self, x, prefix, **heads):
        if not self.is_fused:
            return [self.linear(x, f"{prefix}{name}_").unflatten(1, (count, -1)) for name, count in heads.items()]
        groups = self.groups if self.option("qkv_weight_interleaved", True) else 1
        fused = self.linear(x, prefix).unflatten(1, (groups, -1, self.channels))
        return [part.flatten(1, 2) for part in fused.split([count // groups for count in heads.values()], 2)]

    def attention(self, prefix, q, k, v, freqs, **masking):
        def prepared(x, name):
            kind, is_before = self.option("qk_norm_type"), self.option("qk_norm_before_rope")
            x = self.norm(x, prefix + name, kind) if kind and is_before else x
            x = x if freqs is None else rotate(x, freqs[: len(x), 0], self.option("rotary_pos_interleaved"))
            return self.norm(x, prefix + name, kind) if kind and not is_before else x

        sinks = self.parameters.get(prefix + "core_attention.softmax_offset")
        return self.linear(
            attend(prepared(q, "q_norm."), prepared(k, "k_norm."), v, sinks, **masking), prefix + "proj."
        )

    def self_attention(self, x, freqs):
        child = "self_attention.qkv." if self.option("output_layernorm") else "self_attention.layernorm_qkv."
        x = x if self.option("output_layernorm") else self.norm(x, child + "layer_norm_")
        q, k, v = self.project(x, child, query=HEADS, key=self.groups, value=self.groups)
        window = self.option("window_size", (-1, 0 if "causal" in self.option("self_attn_mask_type", "causal") else -1))
        return self.attention("self_attention.", q, k, v, freqs, window=window), x

    def cross_attention(self, x, memory, freqs):
        x = self.norm(x, "inter_attention.layernorm_query.layer_norm_")
        [q] = self.project(x, "inter_attention.layernorm_query.", query=HEADS)
        k, v = self.project(memory.double(), "inter_attention.key_value.", key=self.groups, value=self.groups)
        return self.attention("inter_attention.", q, k, v, freqs), x

    def mlp(self, x):
        x = self.norm(x, "layernorm_mlp.layer_norm_")
        hidden = self.linear(x, "layernorm_mlp.fc1_")
        if self.option("activation") == "swiglu":
            hidden = F.silu(hidden[:, :FFN]) * hidden[:, FFN:]
        else:
            hidden = F.gelu(hidden, approximate="tanh")
        return self.linear(hidden, "layernorm_mlp.fc2_"), x

    def __call__(self, x, freqs=None, memory=None):
        def added(x, branch, normalized):
            return branch + (normalized if self.option("apply_residual_connection_post_layernorm") else x)

        x = x.double()
        if self.option("parallel_attention_mlp"):
            return x + self.self_attention(x, freqs)[0] + self.mlp(x)[0]
        x = added(x, *self.self_attention(x, freqs))
        x = x if memory is None else added(x, *self.cross_attention(x, memory, freqs))
        x = added(x, *self.mlp(x))
        return self.norm(x, "layernorm.") if self.option("output_layernorm") else x


def randomized(layer):
    """Every parameter then matters, and no two are alike."""
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return layer
