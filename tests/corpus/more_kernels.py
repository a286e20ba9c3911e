"""More right and wrong kernels, model-labelled, on other operators. The format is that of `kernel_corpus`."""

import math

import torch
import torch.nn.functional as F

from tests.corpus import kernel_corpus as kc
from tests.corpus.kernel_corpus import (
    FP8,
    INF,
    lane_sum,
    rand,
    randint,
    randn,
    sometimes,
    wide,
    with_value,
)

ENTRIES = []


class Op(kc.Op):
    """Adds its entries to this corpus, and not to the other."""

    def _add(self, *args):
        before = len(kc.ENTRIES)
        super()._add(*args)
        ENTRIES.extend(kc.ENTRIES[before:])
        del kc.ENTRIES[before:]


def fused(fn):
    def kernel(*args):
        out = fn(*(a.float() if torch.is_tensor(a) and a.is_floating_point() else a for a in args))

        def cast(t):
            return t.to(args[0].dtype) if t.is_floating_point() else t

        return tuple(map(cast, out)) if isinstance(out, tuple) else cast(out)

    return kernel


def const(v):
    return lambda g, d: v


def gn(x, w, b, groups, eps=1e-5, naive=False, corr=0):
    y = x.reshape(len(x), groups, -1)
    m = y.mean(-1, True)
    v = (y * y).mean(-1, True) - m * m if naive else ((y - m) ** 2).sum(-1, True) / (y.shape[-1] - corr)
    return ((y - m) * (v + eps).rsqrt()).reshape(x.shape) * w[:, None] + b[:, None]


op = Op("group_norm", lambda x, w, b, g: F.group_norm(x, g, w, b), (4, 16, 40), (16,), (16,), const(4))
op.ok("two_pass", "fp32 fp16 bf16", "two passes", fused(gn))
op.bad("naive_var", "fp32", "E[x2]-m2 cancels with a large mean", fused(lambda *a: gn(*a, naive=True)))
op.bad("eps", "fp16", "eps 1e-6; small activations", fused(lambda *a: gn(*a, eps=1e-6)))
op.bad("bessel", "fp16", "n-1", fused(lambda *a: gn(*a, corr=1)))

op = Op(
    "batch_norm",
    lambda x, m, v, w, b: F.batch_norm(x, m, v, w, b),
    (8, 16, 20),
    (16,),
    rand(16, lo=0.5, hi=2),
    (16,),
    (16,),
    domains={2: "positive"},
)


def bn(x, m, v, w, b):
    return (x - m[:, None]) * (w * (v + 1e-5).rsqrt())[:, None] + b[:, None]


def bn_fold(x, m, v, w, b):
    s = w * (v + 1e-5).rsqrt()
    return x * s[:, None] + (b - m * s)[:, None]


op.ok("direct", "fp32", "as written", fused(bn))
op.ok("folded", "fp32 bf16", "scale and shift folded", fused(bn_fold))
op.bad("no_eps", "bf16", "dead channel with var near 0", fused(lambda x, m, v, w, b: bn(x, m, v - 1e-5, w, b)))


def conv(x, w, b, mode="constant"):
    c = F.unfold(F.pad(x, (1, 1, 1, 1), mode), 3)
    return (w.flatten(1) @ c + b[:, None]).reshape(len(x), len(w), *x.shape[2:])


op = Op("conv2d", lambda x, w, b: F.conv2d(x, w, b, padding=1), (2, 8, 10, 10), randn(8, 8, 3, 3, std=0.1), (8,))
op.ok("im2col", "fp32 fp16", "im2col", fused(conv))
op.bad("replicate", "bf16", "replicate padding", fused(lambda *a: conv(*a, "replicate")))
op.bad("fp16_weights", "fp32", "weights through fp16", lambda x, w, b: conv(x, w.half().float(), b))
op.bad(
    "bf16_acc",
    "bf16",
    "accumulates each product in bf16",
    lambda x, w, b: sum(
        (w.flatten(1)[:, k, None] * c[:, None] for k, c in enumerate(F.unfold(x, 3, padding=1).unbind(1))), b[:, None]
    ).reshape(len(x), len(w), *x.shape[2:]),
)

op = Op("max_pool", lambda x: F.max_pool2d(x, 3, 2, 1), (2, 4, 12, 12))


def mp(x, v):
    return F.pad(x, (1, 1, 1, 1), value=v).unfold(2, 3, 2).unfold(3, 3, 2).amax((-1, -2))


op.ok("unfold", "fp16", "exact", lambda x: mp(x, -INF))
op.bad("zero_pad", "fp16", "pads with 0", lambda x: mp(x, 0))
op.bad("minus_1e4", "fp32", "pads with -1e4", lambda x: mp(x, -1e4))
op = Op("avg_pool", lambda x: F.adaptive_avg_pool2d(x, 1), (2, 8, 24, 24))
op.ok(
    "lanes",
    "fp32 fp16",
    "warp sum",
    fused(lambda x: (lane_sum(x.flatten(2)) * (1 / (x.shape[2] * x.shape[3])))[..., None]),
)
op.bad(
    "half_sum",
    "fp16",
    "sum stored in fp16 overflows at mean 114",
    lambda x: x.sum((2, 3), True) / (x.shape[2] * x.shape[3]),
)

op = Op("softplus", F.softplus, (32, 100))
op.ok("stable", "fp32 bf16", "max+log1p", fused(lambda x: x.clamp_min(0) + (-x.abs()).exp().log1p()))
op.bad("overflow", "bf16", "inf above 88", fused(lambda x: x.exp().log1p()))
op.bad("threshold5", "fp32", "linear above 5", fused(lambda x: F.softplus(x, threshold=5)))
op.bad(
    "log_1_plus",
    "fp32",
    "log(1+e): 0 below -17, 1% off at -12",
    fused(lambda x: x.clamp_min(0) + (1 + (-x.abs()).exp()).log()),
)

op = Op("softcap", lambda x, c: c * torch.tanh(x / c), (32, 100), const(30.0))
op.ok("reciprocal", "fp32 bf16", "times 1/c", fused(lambda x, c: c * torch.tanh(x * (1 / c))))
op.bad(
    "exp_ratio", "fp16", "NaN above 1330", fused(lambda x, c: c * torch.expm1(2 * x / c) / (torch.exp(2 * x / c) + 1))
)
op.bad("clamp", "bf16", "hard clamp", lambda x, c: x.clamp(-c, c))

op = Op("logsumexp", lambda x: x.logsumexp(-1), (16, 500))


def lse(x, m=None):
    m = x.amax(-1, True).nan_to_num(0, 0, 0) if m is None else m
    return (lane_sum((x - m).exp()).log() + m)[..., 0]


op.ok("lanes", "fp32 fp16", "warp sum", fused(lse))
op.ok(
    "split", "fp32", "split and merged", lambda x: torch.stack([p.logsumexp(-1) for p in x.split(64, -1)]).logsumexp(0)
)
op.bad(
    "max_from_0", "fp32", "max starts at 0: -inf on very negative rows", lambda x: lse(x, x.amax(-1, True).clamp_min(0))
)
op.bad("first_block_max", "bf16", "max from first block only", fused(lambda x: lse(x, x[:, :128].amax(-1, True))))

op = Op("bce", F.binary_cross_entropy_with_logits, (32, 50), rand(32, 50), domains={1: "unit"})


def bce(x, t):
    return x.clamp_min(0) - x * t + (-x.abs()).exp().log1p()


op.ok("stable", "fp32 bf16", "stable form", fused(lambda x, t: bce(x, t).mean()))
op.bad("sigmoid", "fp32", "log(sigmoid) saturates", lambda x, t: F.binary_cross_entropy(x.sigmoid(), t))
op.bad("last_element", "fp16", "skips the last element", fused(lambda x, t: with_value(bce(x, t), (-1, -1), 0).mean()))
op = Op(
    "kl",
    lambda a, b: F.kl_div(a.log_softmax(-1), b.log_softmax(-1), log_target=True, reduction="none").sum(-1),
    (16, 200),
    (16, 200),
)


def kl(a, b):
    la, lb = a.log_softmax(-1), b.log_softmax(-1)
    return lane_sum(b.softmax(-1) * (lb - la))[:, 0]


op.ok("softmax", "fp32 bf16", "softmax for exp(log_softmax)", fused(kl))
op.bad(
    "eps",
    "fp32",
    "log(p+1e-8)",
    lambda a, b: (b.softmax(-1) * ((b.softmax(-1) + 1e-8).log() - (a.softmax(-1) + 1e-8).log())).sum(-1),
)
op.bad("reversed", "bf16", "reverse KL", fused(lambda a, b: kl(b, a)))


def adam_ref(p, g, m, v, t):
    p, m, v = p.clone(), m.clone(), v.clone()
    p.mul_(1 - 1e-3 * 0.1)
    m.lerp_(g, 0.1)
    v.mul_(0.999).addcmul_(g, g, value=0.001)
    p.addcdiv_(m, (v.sqrt() / math.sqrt(1 - 0.999**t)).add_(1e-8), value=-1e-3 / (1 - 0.9**t))
    return p, m, v


def adam(p, g, m, v, t, inside=False, wd=0.1, eps=1e-8):
    m = 0.9 * m + 0.1 * g
    v = 0.999 * v + 0.001 * g * g
    vh = v / (1 - 0.999**t)
    return p - 1e-3 * (m / (1 - 0.9**t) / ((vh + eps).sqrt() if inside else vh.sqrt() + eps) + wd * p), m, v


op = Op("adamw", adam_ref, (16, 64), (16, 64), (16, 64), rand(16, 64, lo=0.1), const(10), domains={3: "positive"})
op.ok("textbook", "fp32 bf16", "textbook order", fused(adam))
op.bad("eps_inside", "fp32", "eps under the root; small gradients", fused(lambda *a: adam(*a, inside=True)))
op.bad("no_decay", "fp32", "no weight decay", fused(lambda *a: adam(*a, wd=0)))
op.bad("step", "bf16", "step off by one", fused(lambda p, g, m, v, t: adam(p, g, m, v, t + 1)))

op = Op("embedding_bag", lambda w, i: F.embedding_bag(i, w, mode="mean", padding_idx=0), (50, 32), randint(50, 16, 20))


def bag(w, i):
    return (w[i] * (i != 0)[..., None]).flip(1).sum(1)


op.ok(
    "gather",
    "fp32 bf16",
    "gather and sum",
    fused(lambda w, i: torch.where((i != 0)[..., None], w[i], 0).flip(1).sum(1) / (i != 0).sum(1, True).clamp_min(1)),
)
op.bad("counts_padding", "bf16", "divides by full length", fused(lambda w, i: bag(w, i) / i.shape[1]))
op = Op("index_add", lambda x, i: x.new_zeros(8, x.shape[1]).index_add_(0, i, x), (400, 32), randint(8, 400))


def atomics(x, i):
    p = torch.randperm(len(x))
    return x.new_zeros(8, x.shape[1]).index_add_(0, i[p], x[p])


op.ok("atomics", "fp32 fp16", "order changes each call", fused(atomics))
op.bad(
    "lost_update", "fp32", "rare lost update", sometimes(97, atomics, lambda x, i: atomics(with_value(x, (3, 5), 0), i))
)
op.bad(
    "bf16_atomics",
    "bf16",
    "accumulates in bf16",
    lambda x, i: sum(F.one_hot(j, 8)[:, None].to(x.dtype) * r for r, j in zip(x, i, strict=False)).contiguous(),
)


def route(x, w):
    p, i = (wide(x) @ wide(w)).softmax(-1).topk(2)
    return (p / p.sum(-1, True)).to(x.dtype), i


def route2(x, w, norm=True):
    s = kc.mm_tiled(x, w)
    p, i = s.topk(2)
    return (p.softmax(-1) if norm else s.softmax(-1).gather(-1, i)), i


op = Op("moe_route", route, (64, 64), randn(64, 8, std=0.2))
op.ok("topk_first", "fp32 bf16", "top-k of logits, then softmax", fused(route2))
op.bad("no_renorm", "bf16", "not renormalised", fused(lambda x, w: route2(x, w, False)))
op.bad(
    "bf16_logits",
    "fp32",
    "logits via bf16",
    lambda x, w: (lambda p, i: (p.softmax(-1), i))(*(x @ w).bfloat16().float().topk(2)),
)
op = Op("argmax", lambda x: x.argmax(-1), (32, 300))
op.ok("max", "bf16", "max().indices", lambda x: x.float().max(-1).indices)
op.bad("from_zero", "fp16", "best starts at 0; all-negative rows", lambda x: x.clamp_min(0).argmax(-1))
op.bad("via_half", "fp32", "compares in bf16", lambda x: x.bfloat16().argmax(-1))
op.bad("tail", "fp32", "misses last column", lambda x: x[:, :-1].argmax(-1))
op = Op("topk", lambda x: tuple(x.topk(8)), (32, 300))
op.ok(
    "sort",
    "fp32 bf16",
    "stable sort; ties are unspecified in topk",
    lambda x: tuple(t[:, :8] for t in x.sort(dim=-1, descending=True, stable=True)),
)
op.bad("uint8_index", "bf16", "index wraps at 256", lambda x: (x.topk(8)[0], x.topk(8)[1] % 256))


def q8(x, rnd=torch.round, floor=1e-8, top=127):
    s = wide(x).abs().amax(-1, True).clamp_min(floor) / top
    return rnd(wide(x) / s).clamp(-127, 127).to(torch.int8), s


def q8r(x):
    a = x.float().abs().amax(-1, True).clamp_min(1e-8)
    return (x.float() * (127 / a)).round().to(torch.int8), a * (1 / 127)


op = Op("int8_quant", q8, (32, 128))
op.ok("reciprocal", "fp32 bf16", "times 127/amax", q8r)
op.bad("truncates", "fp16", "C cast", lambda x: q8(x, torch.trunc))
op.bad("zero_row", "bf16", "scale floor 1e-3", lambda x: q8(x, floor=1e-3))
op.bad(
    "bf16_division", "fp32", "quotient rounded to bf16 first", lambda x: q8(x, lambda y: y.bfloat16().float().round())
)


def i8(*s):
    return lambda g, d: torch.randint(-128, 128, s, generator=g, dtype=torch.int8)


op = Op(
    "int8_mm",
    lambda x, q, s: x @ (q.to(x.dtype) * s),
    (16, 128),
    i8(128, 32),
    rand(32, lo=0.001, hi=0.01),
    domains={2: "positive"},
)
op.ok("epilogue", "fp32 fp16", "scale after", fused(lambda x, q, s: x @ q.float() * s))
op.bad("unscaled_half", "fp16", "unscaled sum in fp16 overflows", lambda x, q, s: (x @ q.half()) * s)
op.bad("minus_128", "fp16", "-128 read as -127", fused(lambda x, q, s: x @ q.clamp_min(-127).float() * s))


def rq(x, r, w, top=448.0, alt=False, eps=1e-6):
    h = wide(x) + wide(r)
    ms = lane_sum(h * h) / h.shape[-1] if alt else (h * h).mean(-1, True)
    y = h * (ms + eps).rsqrt() * w
    s = y.abs().amax(-1, True).clamp_min(1e-10) / top
    return (y * (1 / s) if alt else y / s).clamp(-448, 448).to(FP8), s, h.to(x.dtype)


op = Op("rms_fp8", rq, (16, 256), (16, 256), (256,))
op.ok("lanes", "fp32 bf16", "warp sum and reciprocal", lambda *a: rq(*a, alt=True))
op.bad("240", "bf16", "fnuz maximum", lambda *a: rq(*a, top=240.0))
op.bad("residual", "bf16", "returns old residual", lambda x, r, w: (*rq(x, r, w)[:2], r.clone()))
op.bad("eps", "fp16", "1e-5", lambda *a: rq(*a, eps=1e-5))


def attn(q, k, v, window=None, slopes=None, tile=False, fill=-INF, pd=None, causal=True):
    r = q.shape[1] // k.shape[1]
    k, v = ((t.repeat(1, r, 1, 1) if tile else t.repeat_interleave(r, 1)) for t in (k, v))
    s = (q @ k.mT) * q.shape[-1] ** -0.5
    d = torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])
    if slopes is not None:
        s = s - slopes[:, None, None] * d
    s = s.masked_fill((d < 0) | (d >= (window or 9999)), fill)
    e = (s - s.amax(-1, True)).exp()
    return ((e.to(pd).float() if pd else e) @ v) / e.sum(-1, True)


op = Op(
    "gqa_sdpa",
    lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
    (1, 4, 40, 32),
    (1, 2, 40, 32),
    (1, 2, 40, 32),
)
op.ok("flash", "fp32 fp16", "normalises last", fused(attn))
op.ok("p_bf16", "bf16", "P rounded to bf16 as FlashAttention does", fused(lambda *a: attn(*a, pd=torch.bfloat16)))
op.ok("p_fp16", "fp16", "P rounded to fp16 as FlashAttention does", fused(lambda *a: attn(*a, pd=torch.float16)))
op.bad("head_map", "bf16", "h % kv", fused(lambda *a: attn(*a, tile=True)))
op.bad("mask_minus_50", "fp16", "mask is -50", fused(lambda *a: attn(*a, fill=-50.0)))
op.bad("p_fp8", "bf16", "P via fp8", fused(lambda *a: attn(*a, pd=FP8)))


def swa(q, k, v, sl, w):
    d = torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])
    return F.scaled_dot_product_attention(
        q, k, v, attn_mask=(-sl[:, None, None] * d).masked_fill((d < 0) | (d >= w), -INF)
    )


op = Op(
    "alibi_window",
    swa,
    (1, 4, 40, 32),
    (1, 4, 40, 32),
    (1, 4, 40, 32),
    lambda g, d: (2.0 ** -torch.arange(2, 10, 2)).to(d),
    const(16),
    domains={3: "fixed"},
)
op.ok("flash", "fp32 bf16", "written out", fused(lambda q, k, v, s, w: attn(q, k, v, w, s)))
op.bad("window", "bf16", "off by one", fused(lambda q, k, v, s, w: attn(q, k, v, w + 1, s)))
op.bad(
    "last_slope", "bf16", "smallest slope dropped", fused(lambda q, k, v, s, w: attn(q, k, v, w, with_value(s, -1, 0)))
)


def welford(x):
    m = torch.zeros_like(x[:, 0])
    s = m
    for n, c in enumerate(x.unbind(1), 1):
        d = c - m
        m = m + d / n
        s = s + d * (c - m)
    return (s / (n - 1)).sqrt()


op = Op("std", lambda x: x.std(-1), (16, 96))
op.ok("welford", "fp32 bf16", "Welford", fused(welford))
op.bad("biased", "bf16", "n: 0.5% low", fused(lambda x: x.std(-1, correction=0)))
op.bad(
    "naive",
    "fp32",
    "cancels",
    lambda x: (((x * x).sum(-1) - x.sum(-1) ** 2 / x.shape[1]) / (x.shape[1] - 1)).clamp_min(0).sqrt(),
)
op = Op("l2", lambda x: F.normalize(x, dim=-1), (16, 128))
op.ok("rsqrt", "fp32 bf16", "rsqrt", fused(lambda x: x * lane_sum(x * x).clamp_min(1e-24).rsqrt()))
op.bad("no_eps", "bf16", "NaN on zero row", fused(lambda x: x / x.norm(dim=-1, keepdim=True)))
op.bad(
    "half_squares",
    "fp16",
    "squares in fp16",
    lambda x: (x / (x * x).float().sum(-1, True).sqrt().clamp_min(1e-12)).half(),
)


def ssm(x, a):
    out = torch.empty_like(x)
    h = torch.zeros_like(wide(x[:, 0]))
    for t in range(x.shape[1]):
        h = wide(a[:, t]) * h + x[:, t]
        out[:, t] = h
    return out


def hillis(x, a):
    d = 1
    while d < x.shape[1]:
        x = torch.cat((x[:, :d], x[:, d:] + a[:, d:] * x[:, :-d]), 1)
        a = torch.cat((a[:, :d], a[:, d:] * a[:, :-d]), 1)
        d *= 2
    return x.clone()


op = Op("ssm", ssm, (4, 32, 16), rand(4, 32, 16, lo=0.8), domains={1: "unit"})
op.ok("parallel", "fp32 bf16", "associative scan", fused(hillis))
op.bad(
    "cumprod_ratio",
    "fp32",
    "divides by the cumprod, which underflows",
    lambda x, a: a.cumprod(1) * (x / a.cumprod(1)).cumsum(1),
)
op.bad("no_carry", "bf16", "state reset each chunk", fused(lambda x, a: hillis(x, with_value(a, (slice(None), 16), 0))))


def clip(g, mx):
    n = wide(g).norm().item()
    return g * min(1.0, mx / (n + 1e-6))


op = Op("clip_item", clip, (32, 100), const(1.0))
op.ok(
    "on_device",
    "fp32 bf16",
    "no sync",
    fused(lambda g, mx: g * (mx / (lane_sum(g * g).sum().sqrt() + 1e-6)).clamp_max(1)),
)
op.bad("always", "fp32", "also scales small gradients up", lambda g, mx: g * (mx / (g.norm() + 1e-6)))


def add_module(name, dtype):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = torch.nn.LayerNorm(32), torch.nn.Linear(32, 64), torch.nn.GELU(), torch.nn.Linear(64, 32)
    module = torch.nn.Sequential(*layers).to(dtype)
    p = [parameter.detach().float() for parameter in module.parameters()]

    def mlp(x, act=F.gelu):
        return act(F.layer_norm(x, (32,), p[0], p[1]) @ p[2].T + p[3]) @ p[4].T + p[5]

    def other_gelu(h):
        return F.gelu(h, approximate="tanh") if name == "fp32" else h * (1.702 * h).sigmoid()

    op = Op("module", module, (16, 32))
    op.ok("fused", name, "float32 inside", fused(mlp))
    op.bad("act", name, "other Gelu", fused(lambda x: mlp(x, other_gelu)))


for name, dtype in kc.DTYPES.items():
    add_module(name, dtype)
