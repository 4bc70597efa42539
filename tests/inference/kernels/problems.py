"""Seeded regressions, ordinary and degenerate, on which every kernel must equal the reference."""

import torch

from ldr.inference.heads import Design
from ldr.inference.regression import pose
from ldr.likelihoods import LIKELIHOODS, likelihood_class
from tests.support import medians, simulated, some_extras

METHODS = [("laplace", "bernoulli"), ("variational", "bernoulli"), ("laplace", "gaussian")]
ONE_HEAD = [name for name in LIKELIHOODS if likelihood_class(name)().outputs == 1]
DEGENERATE = (
    "all 0",
    "all 1",
    "separable",
    "one row",
    "duplicate rows",
    "identical tasks",
    "constant feature",
    "collinear features",
    "no prior variance",
    "tiny features",
    "no rows",
    "confident mistakes",
)


def regression(likelihood, heads, rows, size, case="", dtype=torch.float32, noise=0.7, seed=0):
    """Ragged heads whose padding holds junk. The logits' prior s.d. is about 1.5."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(*shape, generator=generator, dtype=dtype)

    offset, design = normal(heads, rows), 1.5 * normal(heads, rows, size) / size**0.5
    lengths = torch.randint((rows + 1) // 2, rows + 1, (heads, 1), generator=generator)
    match case:
        case "one row":
            lengths[:] = 1
        case "no rows":
            lengths[0] = 0
        case "duplicate rows":
            offset[:], design[:] = offset[:, :1].clone(), design[:, :1].clone()
        case "identical tasks":
            offset[:], design[:] = offset[:1].clone(), design[:1].clone()
        case "constant feature":
            design[..., 0] = 1
        case "collinear features":
            design[:] = design[..., :1].clone()
        case "no prior variance":
            design[:] = 0
        case "tiny features":
            design *= 1e-6
        case "separable":
            design *= 3
    z = offset + (design @ normal(heads, size, 1)).squeeze(-1)
    labels = z if case == "separable" else z + noise * normal(heads, rows)
    if likelihood == "bernoulli":
        labels = (labels > 0).to(dtype)
    if case in ("all 0", "all 1"):
        labels[:] = case == "all 1"
    if case == "confident mistakes":
        offset[:, 0] = 200 * (0.5 - labels[:, 0])
    mask = (torch.arange(rows) < lengths).to(dtype)
    design = torch.where(mask.bool().unsqueeze(-1), design, 10 * normal(heads, rows, size))
    weights = {"noise": torch.tensor([noise], dtype=dtype)}
    return pose(likelihood_class(likelihood)(), offset[None], design[None], labels, mask, weights)[
        0
    ]


def problem_of(likelihood, tasks, rows, size):
    """Features, labels, row weights that are zero for padding, extras and shared weights."""
    features = torch.randn(1, tasks, rows, size, dtype=torch.float64) / size**0.5
    labels = simulated(likelihood, 2 * features[0].sum(-1))
    extras = some_extras(likelihood, labels)
    mask = extras["weight"] * (torch.rand(tasks, rows) < 0.8)
    mask[:, 0] = 1
    weights = medians(likelihood) | {
        "head.mean": torch.randn(1, *likelihood.base_logits.shape, size, dtype=torch.float64),
        "head.factor": 0.8 * torch.eye(size, dtype=torch.float64)[None],
    }
    return features, labels, mask, extras, weights


def posed(likelihood, *shape):
    """The regression of `problem_of`, in float64."""
    features, labels, mask, extras, weights = problem_of(likelihood, *shape)
    return pose(likelihood, *Design.of(features, weights)[:2], labels, mask, weights, extras)[0]


def assert_same(found, expected, problem, tolerance):
    """Each field to within `tolerance` of its largest entry. Padding has no weight to vary."""
    assert not found.info.any() and not expected.info.any()
    for name in set(found._fields) - {"info", "logits"}:
        ours, theirs = getattr(found, name), getattr(expected, name)
        if ours is theirs is None:
            continue
        if name == "weight_gradient":
            ours, theirs = ours * problem.targets.weight, theirs * problem.targets.weight
        limit = tolerance * max(float(theirs.abs().max()), 1)
        torch.testing.assert_close(
            ours, theirs, atol=limit, rtol=0, msg=lambda m, n=name: f"{n}: {m}"
        )
