"""For each padding rule, code that needs it. A key names the rules that its sample must reach.

A sample takes `t`, whose fields are made by `inputs`. It returns a tensor or several.
"""

import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F

import tdgraph
from tdgraph import ops

INFINITE = torch.tensor([-math.inf, 1, 1, 1])


def inputs(n, m, seed):
    """`n` and `m` vary from call to call, as the numbers of nodes and of edges do."""
    generator = torch.Generator().manual_seed(seed)

    def floats(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64).requires_grad_()

    index, other = torch.randint(max(n, 1), (2, m), generator=generator)
    return SimpleNamespace(
        x=floats(n, 4),
        y=floats(m, 4),
        w=floats(4, 4),
        v=floats(4),
        cube=floats(n, 4, 6),
        index=index,
        other=other,
        batch=torch.randint(4, (n,), generator=generator).sort()[0],
        kinds=torch.randint(3, (n, 3), generator=generator),
        ptr=torch.cat([torch.zeros(1, dtype=torch.long), torch.randint(n + 1, (m,), generator=generator).sort()[0]]),
    )


def written(x, write):
    x = x.clone()
    write(x)
    return x


def assigned(x, index, value):
    return written(x, lambda x: x.__setitem__(index, value))


def rows(t):
    return t.index[:, None].expand(-1, 4)


def through_views(t):
    """A write through one view must show in every other."""
    x = t.x * 1
    flat, column, turned = x.view(-1), x[:, 1], x.t()
    column.mul_(3)
    flat[-1] = 7
    turned[0].add_(t.x[:, 2])
    x.unsqueeze(0).permute(2, 0, 1)[3] *= 2
    x[1:].relu_()
    return x, flat, column, turned


def through_moved_rows(t):
    """Padding makes this view a copy."""
    pairs = t.x @ t.y.t()
    flat = pairs.view(-1)
    flat[::2] = 0
    pairs.mul_(2)
    return pairs, flat


def mask_written_in_place(t):
    mask = t.x[:, 0] > -0.5
    first = t.x.detach()[mask]
    mask &= t.x[:, 1] > -0.5
    return first, t.x[mask]


def attention(t, **options):
    query, key = t.cube.transpose(0, 1)[None], t.y.t()[None, :, :, None] * t.cube.sum(0)[None, :, None]
    return F.scaled_dot_product_attention(query, key, key.sin(), **options)


def recurrent(function, t, gates, state):
    weights = [t.w.repeat(gates, 1), t.w.t().repeat(gates, 1), t.v.repeat(gates), t.v.repeat(gates)] * 2
    return function(t.cube.permute(2, 0, 1)[:2], state, weights, True, 1, 0.0, False, True, False)


def with_forces(t, energy):
    return torch.autograd.grad(energy(t.x).sin().sum(), t.x, create_graph=True)[0]


def norm_in_training(t, x):
    mean, var = t.v.detach().clone(), t.v.detach().exp()
    return F.batch_norm(x, mean, var, t.v, t.w[0], True, 0.3), mean, var


def edges(t):
    return torch.stack([t.index, t.other])


def summed(t, rows):
    return t.x.new_zeros(len(t.x), *rows.shape[1:]).index_add(0, t.index, rows)


def pooled(t):
    size = int(t.batch.max()) + 1
    return [t.x.new_zeros(size, 4).index_add(0, t.batch, t.x**power) for power in (1, 2, 3)]


SAMPLES = [
    # Pointwise.
    ("add", lambda t: (t.x + t.v, t.x * t.x.sum(1, keepdim=True), t.x.exp().log1p(), t.x[:, None] - t.y)),
    ("add", lambda t: (t.x * len(t.y), len(t.x) - t.x, t.x / math.sqrt(len(t.y)), t.batch / len(t.y))),
    (
        "add",
        lambda t: (t.index.clamp(max=len(t.x) - 2), t.index >= len(t.x) - 1, t.x / float(t.y.detach().abs().max())),
    ),
    ("where masked_fill", lambda t: (torch.where(t.x > 0, t.x, t.v), t.x.masked_fill(t.x > 0, t.v[0]))),
    ("masked_fill", lambda t: (t.x.masked_fill(t.x > 0, -math.inf).exp(), t.index.masked_fill(t.index > 1, len(t.x)))),
    ("leaky_relu leaky_relu_backward elu elu_backward", lambda t: (F.leaky_relu(t.x) @ t.w, F.elu(t.x) @ t.w)),
    ("softplus softplus_backward gelu gelu_backward", lambda t: (F.softplus(t.x) @ t.w, F.gelu(t.x @ t.w) @ t.w)),
    ("hardtanh hardtanh_backward mish mish_backward", lambda t: (F.relu6(t.x), F.mish(t.x), F.silu(t.x @ t.w) @ t.w)),
    ("hardsigmoid hardsigmoid_backward hardswish hardswish_backward", lambda t: (F.hardsigmoid(t.x), F.hardswish(t.x))),
    ("add", lambda t: (F.hardshrink(t.x), F.softshrink(t.x))),
    ("threshold _prelu_kernel", lambda t: (F.threshold(t.x, 0.1, 2.0), F.prelu(t.x, t.v), F.logsigmoid(t.x))),
    ("div floor_divide", lambda t: (t.index // (t.other + 1), t.index.div(t.other + 1, rounding_mode="trunc"))),
    ("remainder fmod", lambda t: (t.index % (t.other + 1), t.index.fmod(t.other + 1), t.index % len(t.x))),
    ("_to_copy", lambda t: (t.x.float().double(), t.index.double(), (t.x > 0).long())),
    ("tril triu", lambda t: ((t.x @ t.y.t()).tril(), (t.x @ t.y.t()).triu(1))),
    ("_assert_async", lambda t: F.binary_cross_entropy(t.x.sigmoid(), t.x.detach().cos().abs())),
    # Factories.
    (
        "full",
        lambda t: (torch.full_like(t.x, 2), t.x.new_ones(len(t.y)), torch.full((2,), len(t.x)), t.x.new_zeros(())),
    ),
    ("full", lambda t: (torch.tensor([len(t.x), 3]), t.x * torch.tensor([1.0, 2, 3, 4]), t.x.new_tensor(len(t.y)))),
    ("eye linspace logspace", lambda t: (torch.eye(len(t.x)), torch.linspace(0, 1, 4) * torch.logspace(0, 1, 4) * t.x)),
    ("arange", lambda t: (torch.arange(len(t.x), len(t.x) + len(t.y), 2), torch.arange(len(t.y), dtype=torch.double))),
    # Draws, in forms whose values are certain.
    ("native_dropout native_dropout_backward", lambda t: F.dropout(t.x, 1e-12)),
    ("bernoulli", lambda t: (torch.bernoulli((t.x > 0).double()), torch.empty_like(t.x).bernoulli_(1.0))),
    ("rand randn rand_like", lambda t: (torch.rand(len(t.x)) < 1, torch.randn(len(t.y)) < 9, torch.rand_like(t.x) < 1)),
    ("randn_like uniform", lambda t: (torch.normal(t.x.detach(), 0.0), torch.empty_like(t.x).uniform_(2, 3) >= 2)),
    (
        "normal_functional exponential",
        lambda t: (t.x.new_empty(len(t.y)).normal_(2, 0), t.x.new_empty(len(t.x)).exponential_() < 0),
    ),
    (
        "randint randint_like",
        lambda t: (torch.randint(len(t.x), (len(t.y),)) < len(t.x), torch.randint_like(t.index, 1)),
    ),
    ("randperm", lambda t: torch.randperm(len(t.x)).sort()[0]),
    # Views.
    (
        "t transpose permute unsqueeze squeeze",
        lambda t: (t.x.t(), t.cube.mT, t.cube.permute(2, 0, 1), t.x[:, :1].squeeze(1)),
    ),
    ("view", lambda t: (t.cube.view(-1, 6), t.x.t().reshape(-1), (t.x @ t.y.t()).view(-1), t.cube.view(len(t.x), -1))),
    ("view _unsafe_view", lambda t: ((t.x[:, None] * t.y) @ t.w, (t.x[:, None] * t.y).view(len(t.y), len(t.x), 2, 2))),
    (
        "expand repeat",
        lambda t: (t.v.expand(len(t.x), 4), t.x.repeat(2, 3), t.v.repeat(len(t.y), 1), t.x.repeat(len(t.y), 1)),
    ),
    (
        "slice slice_scatter",
        lambda t: (t.x[1:], t.x[:-1], t.x[-2:], t.x[::2], t.x[:2], t.x[:, 1:3], t.y[len(t.x) :], t.x[:99]),
    ),
    ("slice", lambda t: (*t.cube.chunk(3, -1), *t.y.split([len(t.x), len(t.y) - len(t.x)]), t.x.narrow(0, 1, 2))),
    ("select", lambda t: (t.x[0], t.x[-1], t.x[:, 2], t.y[len(t.x) - 1], *t.x.unbind(1))),
    ("slice_scatter", lambda t: (assigned(t.x, -1, 0), assigned(t.y, slice(1, len(t.x) + 1), t.x))),
    ("slice", lambda t: (t.y[t.ptr[2] : t.ptr[5]], t.y[t.index[0], 1:], assigned(t.y, slice(t.ptr[3], None), 1))),
    ("index_put", lambda t: assigned(t.batch, t.x[:, 0] > 0, torch.arange((t.x[:, 0] > 0).sum()))),
    ("embedding", lambda t: (F.embedding_bag(t.kinds, t.w), torch._weight_norm(t.w, t.v[:, None]))),
    ("all", lambda t: torch.distributions.Normal(t.x, t.x.exp(), validate_args=True).log_prob(t.v)),
    ("cat", lambda t: (t.x[:, :1] @ t.w[:1] + t.x[:, 1:] @ t.w[1:], t.y[:, 0] * t.y[:, 1] + t.y[:, 3])),
    ("sum", lambda t: [(h * factor).sum(0) for h in [t.x.detach().float().exp()] for factor in (1, INFINITE, 1e300)]),
    ("slice_scatter", through_views),
    ("slice_scatter", through_moved_rows),
    (
        "diagonal diagonal_scatter",
        lambda t: ((t.x @ t.x.t()).diagonal(), written(t.x @ t.x.t(), lambda x: x.diagonal().zero_())),
    ),
    ("cat", lambda t: (torch.cat([t.x, t.w, t.y, t.x]), torch.cat([t.x, t.x], 1), torch.stack([t.x, t.x.sin()], 1))),
    (
        "cat",
        lambda t: (
            F.pad(t.x, (1, 2, 2, 1), value=3),
            F.pad(t.x, (0, 0, -1, len(t.y))),
            t.x.roll(2, 0),
            t.x.diff(dim=0),
        ),
    ),
    ("flip", lambda t: (t.x.flip(0), t.cube.flip(0, 2))),
    # Reductions.
    (
        "sum nansum mean",
        lambda t: (t.x.sum(), t.x.nansum(0), t.x.mean(0), t.cube.mean((0, 2), True), t.x.mean(1), t.x.mean()),
    ),
    ("any all prod", lambda t: ((t.x > 1).any(0), (t.x < 2).all(), t.x.detach().prod(0))),
    (
        "max amax argmax",
        lambda t: (*t.x.max(0), (-t.x.exp()).max(), t.x.amax(0), t.x.argmax(), t.batch.max(), t.x.max(t.v)),
    ),
    (
        "min amin argmin",
        lambda t: (*t.x.min(0), t.x.exp().min(), *t.x.detach().aminmax(dim=0), t.x.argmin(0), (t.x > 0).min()),
    ),
    ("argmax", lambda t: (torch.full_like(t.x, -math.inf).argmax(0), (t.x > 9).long().argmax(0))),
    ("logsumexp", lambda t: (t.x.logsumexp(0), t.x.logsumexp(1))),
    ("_softmax _softmax_backward_data", lambda t: (t.x.softmax(0), t.x.softmax(1))),
    (
        "_log_softmax _log_softmax_backward_data",
        lambda t: (t.x.log_softmax(0), F.cross_entropy(t.y @ t.x.t(), t.index)),
    ),
    (
        "linalg_vector_norm",
        lambda t: [torch.linalg.vector_norm(t.x, order, 0) for order in (2, 1, -1, math.inf, -math.inf)],
    ),
    ("linalg_vector_norm", lambda t: (F.normalize(t.x), F.cosine_similarity(t.x, t.x.sin(), 0), t.x.norm())),
    ("var std", lambda t: (t.x.var(0), t.x.std(), t.x.var(1), t.x.std(1), t.x.std(0, unbiased=False))),
    ("var_mean std_mean", lambda t: (*torch.var_mean(t.x, 0), *torch.var_mean(t.x, 1), *torch.std_mean(t.x, 1))),
    (
        "median nanmedian kthvalue mode",
        lambda t: (*t.x.median(1), *t.x.nanmedian(1), *t.x.kthvalue(2), *t.kinds.mode()),
    ),
    ("linalg_cross glu", lambda t: (torch.linalg.cross(t.x[:, :3], t.x[:, 1:]), F.glu(t.x))),
    ("linalg_cross", lambda t: (t.cube[:, :3, :3].det(), t.cube[:, :3, :3].inverse())),
    ("cumsum cumprod logcumsumexp", lambda t: (t.x.cumsum(0), t.x.detach().cumprod(0), t.x.detach().logcumsumexp(0))),
    ("cummax cummin", lambda t: (*t.x.cummax(0), *t.x.cummin(0))),
    ("cumsum", lambda t: written(t.x.new_zeros(len(t.x) + 1), lambda x: torch.cumsum(t.batch, 0, out=x[1:]))),
    # Ordering.
    ("sort", lambda t: (*t.x.sort(0), *t.x.sort(0, descending=True), *t.x.sort(1), *t.index.sort(stable=True))),
    ("sort", lambda t: [t.x.detach().log().sort(dim=0, descending=down, stable=True)[1] for down in (False, True)]),
    ("sort", lambda t: (*t.index.unique(return_inverse=True, return_counts=True), t.batch.unique_consecutive())),
    (
        "sort topk",
        lambda t: ((t.y > 0).double().repeat(3, 1).sort(0)[1], t.index.topk(5)[1], t.y.sort(dim=0, stable=True)[0]),
    ),
    ("topk", lambda t: (*t.x.topk(2, 0), *t.x.topk(2, 1), *t.y.topk(len(t.x), 0, largest=False))),
    (
        "searchsorted bucketize",
        lambda t: (torch.searchsorted(t.batch, t.index, right=True), torch.bucketize(t.index, t.batch)),
    ),
    (
        "searchsorted",
        lambda t: (t.x.repeat_interleave(t.batch, 0), t.x.repeat_interleave(2, 0), torch.isin(t.batch, t.index)),
    ),
    # Products.
    ("mm addmm", lambda t: (t.x @ t.y.t(), t.x.t() @ t.x, F.linear(t.x, t.w, t.v), (t.x @ t.y.t()) @ t.y)),
    ("bmm baddbmm", lambda t: (t.cube @ t.cube.mT, t.x.t()[None] @ t.x[None], torch.baddbmm(t.w, t.cube, t.cube.mT))),
    ("mv addmv dot", lambda t: (t.x.t().mv(t.x[:, 0]), torch.addmv(t.v, t.x.t(), t.x[:, 1]), t.x[:, 0].dot(t.x[:, 1]))),
    ("bmm", lambda t: (torch.einsum("nab,nc->abc", t.cube, t.x), F.bilinear(t.x, t.x, t.w.expand(2, 4, 4)))),
    ("_cdist_forward _cdist_backward", lambda t: (torch.cdist(t.x, t.y, 1), torch.cdist(t.x, t.y))),
    # Indexing.
    ("index_select index_add", lambda t: (t.x[t.index], t.x.t().index_select(1, t.index), t.w[t.batch])),
    (
        "index index_put",
        lambda t: (t.x[t.index - len(t.x)], t.cube[t.index, :, t.other % 6], t.x[t.index[:, None], t.batch]),
    ),
    (
        "gather scatter_add",
        lambda t: (t.x.take_along_dim(t.kinds, 1), t.x.gather(0, torch.stack([t.index, t.other], 1))),
    ),
    ("scatter", lambda t: (t.x.scatter(0, rows(t), 2.0), t.y.scatter(0, t.x.argsort(0), t.x), F.one_hot(t.kinds, 3))),
    (
        "scatter_reduce",
        lambda t: [t.x.scatter_reduce(0, rows(t), t.y, how, include_self=False) for how in ("amax", "mean")],
    ),
    ("scatter_reduce", lambda t: t.w.scatter_reduce(0, t.batch[:, None].expand(-1, 4), t.x, "amin")),
    (
        "index_add",
        lambda t: (t.x.index_add(0, t.index, t.y, alpha=2), t.w.index_add(0, t.batch, t.x), t.index.bincount()),
    ),
    (
        "index_copy index_reduce",
        lambda t: (
            t.y.index_copy(0, t.x[:, 0].argsort(), t.x),
            t.x.detach().index_reduce(0, t.index, t.y.detach(), "amax"),
        ),
    ),
    ("index_fill", lambda t: (t.x.index_fill(0, t.index[:2], 3), t.w.index_fill(1, t.batch, t.v[0].detach()))),
    (
        "index_put",
        lambda t: (
            assigned(t.y, t.x[:, 0].argsort(), t.x),
            assigned(t.x, (t.index, t.other % 4), 1),
            assigned(t.w, t.batch, 0),
        ),
    ),
    (
        "embedding embedding_dense_backward",
        lambda t: (F.embedding(t.kinds, t.w), F.embedding(t.batch, t.w, padding_idx=1)),
    ),
    # Sizes from the data.
    ("nonzero", lambda t: (t.x[t.x > 0], t.x[t.x[:, 0] > -1], (t.x > 0).nonzero(), t.x.masked_select(t.v > -9))),
    (
        "nonzero",
        lambda t: (
            assigned(t.x, t.x > 0, 0),
            assigned(t.x, t.x > 0, t.x[t.x > 0].sin()),
            t.x.masked_scatter(t.x > 0, t.y),
        ),
    ),
    ("nonzero", mask_written_in_place),
    ("_local_scalar_dense", lambda t: (t.x.new_zeros(int(t.index.max()) + 1), t.x * t.index.sum().item())),
    (
        "_local_scalar_dense",
        lambda t: t.x if torch.equal(t.x, t.x) and t.y.abs().max() < 99 and t.x.allclose(t.x) else t.y,
    ),
    # Norms.
    (
        "native_layer_norm native_layer_norm_backward",
        lambda t: (F.layer_norm(t.x, (4,), t.v, t.v), F.layer_norm(t.x, t.x.shape)),
    ),
    (
        "native_group_norm native_group_norm_backward",
        lambda t: (F.group_norm(t.cube, 2, t.v, t.v), F.group_norm(t.x.t()[None], 2)),
    ),
    (
        "tdgraph::batch_norm tdgraph::batch_norm_backward",
        lambda t: (*norm_in_training(t, t.x), *norm_in_training(t, t.cube)),
    ),
    ("tdgraph::batch_norm", lambda t: (norm_in_training(t, t.y)[0].relu(), *norm_in_training(t, t.x.t()[None]))),
    ("_native_batch_norm_legit_no_training", lambda t: F.batch_norm(t.x.detach(), t.v.detach(), t.v.detach().exp())),
    (
        "mean",
        lambda t: (
            F.batch_norm(t.x, t.v.detach(), t.v.detach().exp(), t.v),
            F.instance_norm(t.x.t()[None]),
            F.rms_norm(t.x, (4,)),
        ),
    ),
    ("mean", lambda t: with_forces(t, lambda x: F.layer_norm(x, (4,), t.v) * norm_in_training(t, x)[0])),
    # Windows, attention and recurrence.
    (
        "convolution convolution_backward",
        lambda t: (
            F.conv1d(t.cube, t.w[:, :, None], t.v),
            F.conv1d(t.x.t()[None], t.w[:, :, None].repeat(1, 1, 3), t.v, padding=1),
        ),
    ),
    ("max_pool2d_with_indices max_pool2d_with_indices_backward", lambda t: F.max_pool1d(t.cube, 2)),
    ("avg_pool2d avg_pool2d_backward", lambda t: F.avg_pool1d(t.cube, 2)),
    ("_adaptive_avg_pool2d _adaptive_avg_pool2d_backward", lambda t: F.adaptive_avg_pool1d(t.cube, 4)),
    ("adaptive_max_pool2d adaptive_max_pool2d_backward", lambda t: F.adaptive_max_pool1d(t.cube, 4)),
    (
        "tdgraph::dense_attention tdgraph::dense_attention_backward",
        lambda t: (attention(t), attention(t, attn_mask=(t.x @ t.y.t()).detach())),
    ),
    ("tdgraph::dense_attention", lambda t: attention(t, attn_mask=(t.index >= t.index[0])[None])),
    ("_safe_softmax", lambda t: (attention(t, is_causal=True), attention(t, attn_mask=t.x @ t.y.t()))),
    ("addmm", lambda t: recurrent(torch.gru, t, 3, t.x.expand(2, -1, -1))),
    ("addmm", lambda t: recurrent(torch.lstm, t, 4, [t.x.expand(2, -1, -1)] * 2)),
    # tdgraph's own operators, and those that the passes make.
    (
        "tdgraph::scatter_messages tdgraph::dot_along_edges",
        lambda t: [ops.aggregate(t.x, edges(t), how, t.y[:, 0]) for how in ("sum", "mean", "max")],
    ),
    (
        "tdgraph::scatter_messages",
        lambda t: (summed(t, t.x[t.other] * t.y[:, :1]), summed(t, t.cube[t.other] * t.y[:, :, None]), summed(t, t.y)),
    ),
    (
        "tdgraph::segment_reduce tdgraph::segment_reduce_backward",
        lambda t: ops.segment_reduce(t.x, t.ptr, ("mean", "max", "std")),
    ),
    ("tdgraph::segment_broadcast", lambda t: ops.segment_broadcast(t.y, t.ptr, len(t.x))),
    ("tdgraph::segment_softmax tdgraph::segment_softmax_backward", lambda t: ops.segment_softmax(t.x, t.ptr)),
    (
        "tdgraph::segment_attention tdgraph::segment_attention_backward",
        lambda t: ops.segment_attention(t.cube, t.cube.sin(), t.cube, t.ptr),
    ),
    ("tdgraph::segment_reduce", lambda t: (tdgraph.nn.global_max_pool(t.y, t.index), tdgraph.nn.softmax(t.y, t.index))),
    (
        "index_select",
        lambda t: (*tdgraph.nn.to_dense_batch(t.x, t.batch), tdgraph.nn.to_dense_adj(edges(t), t.batch * 0)),
    ),
    ("index_add", lambda t: [tdgraph.scatter.scatter(t.y, t.index, 0, reduce=how) for how in ("sum", "mean", "max")]),
    (
        "tdgraph::embedding_sum tdgraph::embedding_sum_backward",
        lambda t: sum(F.embedding(t.kinds[:, at], t.w[: 4 - at % 2] * at) for at in range(3)),
    ),
    ("tdgraph::sorted_offsets", pooled),
]

# A pass drops the first three unless they copy a parameter, and only CUDA has the last: see test_cuda_calls.py.
ELSEWHERE = ("detach", "alias", "clone", "tdgraph::dense_attention_with_dropout")

# A rule would be wrong for these.
REFUSED = [
    ("embedding with scale_grad_by_freq", lambda t: F.embedding(t.batch, t.w, scale_grad_by_freq=True)),
    ("median along", lambda t: t.x.median(0)),
    ("argmax along", lambda t: t.x.t().argmax()),
    ("avg_pool2d along", lambda t: F.avg_pool1d(t.x.t()[None], 2)),
    ("convolution along", lambda t: F.conv_transpose1d(t.x.t()[None], t.w[:, :, None])),
    ("linalg_svd", lambda t: torch.linalg.svdvals(t.w)),
    ("as_strided", lambda t: t.x.as_strided((2,), (1,))),
]
