"""`inference.laplace` and `inference.variational` at a fixed number of steps, one program a head.

A head's design is read once and its gradient written once. In between, all stays on the chip.
Rows and weights are padded to powers of two with zeros, which change nothing.
"""

import triton
import triton.language as tl

_SIZES = ["rows", "size", "steps"]
_POINTERS = ["value_at", "weight_at", "offset_at", "design_at"]


@triton.jit
def _derivatives(z: tl.tensor, value: tl.tensor, likelihood: tl.constexpr) -> tl.tuple:
    """f, r, W and dW/dz, as in `model.likelihoods`."""
    if likelihood == "Gaussian":
        residual = value - z
        fit = -0.5 * residual * residual
        curvature = tl.full(residual.shape, 1.0, residual.dtype)
        slope = tl.zeros_like(residual)
    else:
        sign = 2 * value - 1
        margin = sign * z
        tail = tl.exp(-tl.abs(margin))
        miss = tl.where(margin > 0, tail, 1.0) / (1 + tail)
        fit = tl.minimum(margin, 0.0) - tl.log(1 + tail)
        residual = sign * miss
        curvature = miss * (1 - miss)
        slope = sign * curvature * (2 * miss - 1)
    return fit, residual, curvature, slope


@triton.jit
def _averages(
    z: tl.tensor, variance: tl.tensor, value: tl.tensor, rule: tl.tuple, likelihood: tl.constexpr
) -> tl.tuple:
    """f, r and W, averaged over each row's logit."""
    nodes, weights = rule
    points = z[:, None] + tl.sqrt(variance)[:, None] * nodes[None, :]
    fit, residual, curvature, _ = _derivatives(points, value[:, None], likelihood)
    return _matvec(fit, weights), _matvec(residual, weights), _matvec(curvature, weights)


@triton.jit
def _matvec(matrix: tl.tensor, vector: tl.tensor) -> tl.tensor:
    return tl.sum(matrix * vector[None, :], 1)


@triton.jit
def _vecmat(vector: tl.tensor, matrix: tl.tensor) -> tl.tensor:
    return tl.sum(vector[:, None] * matrix, 0)


@triton.jit
def _product(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Three TF32 products are as exact as one in float32. A single one would not factorise."""
    if left.dtype == tl.float32:
        product = tl.dot(left, right, input_precision="tf32x3")
    else:
        product = tl.dot(left, right, input_precision="ieee", out_dtype=tl.float64)
    return product


@triton.jit
def _invert(design: tl.tensor, curvature: tl.tensor, size: tl.tensor) -> tl.tuple:
    """The inverse and log determinant of H = I + P'WP, by the sweep operator.

    Sweeping every pivot turns H into -H^-1, and the pivots multiply to the determinant.
    """
    index = tl.arange(0, design.shape[1])
    row, column = index[:, None], index[None, :]
    matrix = _product(tl.trans(design * curvature[:, None]), design)
    matrix = tl.where(row == column, matrix + 1, matrix)
    pivots = tl.full(index.shape, 1.0, design.dtype)
    k = 0
    while k < size:
        down = tl.sum(tl.where(column == k, matrix, 0.0), 1)
        along = tl.sum(tl.where(row == k, matrix, 0.0), 0)
        pivot = tl.sum(tl.where(index == k, along, 0.0))
        pivots = tl.where(index == k, pivot, pivots)
        down = tl.where(index == k, -1.0, down) / pivot
        along = tl.where(index == k, -1.0, along)
        matrix = tl.where((row == k) | (column == k), 0.0, matrix) - down[:, None] * along[None, :]
        k += 1
    return -matrix, tl.sum(tl.log(pivots))


@triton.jit
def _newton_step(
    rows: tl.tuple,
    covariance: tl.tensor,
    u: tl.tensor,
    z: tl.tensor,
    variance: tl.tensor,
    residual: tl.tensor,
    lengths: tl.tensor,
    likelihood: tl.constexpr,
) -> tl.tuple:
    """The new mean and logits, and the slope along the direction. See `line_search`."""
    value, weight, design = rows
    slope = _vecmat(residual, design) - u
    direction = _matvec(covariance, slope)
    change = _matvec(design, direction)
    if likelihood == "Gaussian":
        u, z = u + direction, z + change
    else:
        flattening = 1 / tl.sqrt(1 + 0.35 * variance)  # `Bernoulli.plug_in`
        shift = residual - weight * _derivatives(flattening * z, value, likelihood)[1]
        points = flattening[:, None] * (z[:, None] + change[:, None] * lengths[None, :])
        residuals = weight[:, None] * _derivatives(points, value[:, None], likelihood)[1]
        near = _vecmat(change, residuals + shift[:, None])
        near -= tl.sum(u * direction) + lengths * tl.sum(direction * direction)
        # Each length is paired with the next. The last is repeated, so it has an empty gap.
        index = tl.arange(0, lengths.shape[0])
        following = (index[None, :] == index[:, None] + 1).to(z.dtype)
        far, further = _matvec(following, near), _matvec(following, lengths)
        root = lengths + (further - lengths) * near / tl.abs(near - far)
        root = tl.minimum(root, tl.minimum(further, 2 * lengths))
        length = tl.max(tl.where((near > 0) & (further > lengths), root, 0.0))
        u, z = u + length * direction, z + length * change
    return u, z, tl.sum(slope * direction)


@triton.jit
def _laplace(
    rows: tl.tuple,
    z: tl.tensor,
    size: tl.tensor,
    steps: tl.tensor,
    lengths: tl.tensor,
    likelihood: tl.constexpr,
) -> tl.tuple:
    value, weight, design = rows
    u = tl.zeros([design.shape[1]], z.dtype)
    covariance = tl.zeros([design.shape[1], design.shape[1]], z.dtype)
    no_variance = tl.zeros_like(z)
    unit_curvature, curvature_slope = no_variance, no_variance
    logdet, gain = tl.sum(u), tl.sum(u)
    step = 0
    while step < steps:
        _, residual, unit_curvature, curvature_slope = _derivatives(z, value, likelihood)
        covariance, logdet = _invert(design, weight * unit_curvature, size)
        u, z, gain = _newton_step(
            rows, covariance, u, z, no_variance, weight * residual, lengths, likelihood
        )
        step += 1
    if likelihood == "Gaussian":  # a second exact step restores the digits that low noise costs
        u, z, gain = _newton_step(
            rows, covariance, u, z, no_variance, weight * (value - z), lengths, likelihood
        )

    fit, unit_residual, _, _ = _derivatives(z, value, likelihood)
    residual, curvature = weight * unit_residual, weight * unit_curvature
    solved = _product(design, covariance)
    variance = tl.sum(solved * design, 1)
    tilt = -0.5 * variance * weight * curvature_slope
    shift = _vecmat(tilt, solved)
    moved = _matvec(design, shift)
    by_offset = residual + tilt - curvature * moved
    by_design = by_offset[:, None] * u[None, :] + residual[:, None] * shift[None, :]
    by_design -= curvature[:, None] * solved
    by_weight = fit - 0.5 * variance * unit_curvature + unit_residual * moved
    evidence = tl.sum(weight * fit) - 0.5 * (tl.sum(u * u) + logdet)
    return u, curvature, evidence, by_offset, by_design, by_weight, 0.5 * gain, logdet


@triton.jit
def _variational(
    rows: tl.tuple,
    z: tl.tensor,
    size: tl.tensor,
    steps: tl.tensor,
    lengths: tl.tensor,
    rule: tl.tuple,
    tolerance: tl.tensor,
    likelihood: tl.constexpr,
) -> tl.tuple:
    value, weight, design = rows
    u = tl.zeros([design.shape[1]], z.dtype)
    curvature, solved = tl.zeros_like(z), tl.zeros_like(design)
    fit, residual, best = _averages(z, tl.sum(design * design, 1), value, rule, likelihood)
    logdet, gain = tl.sum(u), tl.sum(u)
    rate, elbo = gain + 1, gain - float("inf")
    step = 0
    while step < steps:
        gap = weight * best - curvature
        curvature += rate * gap
        covariance, logdet = _invert(design, curvature, size)
        solved = _product(design, covariance)
        variance = tl.maximum(tl.sum(solved * design, 1), 0.0)
        pull = weight * _averages(z, variance, value, rule, likelihood)[1]
        u, z, slope = _newton_step(rows, covariance, u, z, variance, pull, lengths, likelihood)
        gain = 0.5 * slope + 0.25 * tl.sum(gap * variance * gap * variance)
        fit, residual, best = _averages(z, variance, value, rule, likelihood)
        reached = tl.sum(weight * fit + 0.5 * curvature * variance) - 0.5 * (tl.sum(u * u) + logdet)
        rate = tl.where(reached < elbo - tolerance, 0.5 * rate, rate)
        elbo = reached
        step += 1

    by_offset = weight * residual
    by_design = by_offset[:, None] * u[None, :] - (weight * best)[:, None] * solved
    return u, curvature, elbo, by_offset, by_design, fit, gain, logdet


# A new version for each size or alignment would be compiled in the middle of a graph's capture.
@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=_POINTERS)
def solve_heads(
    value_at: tl.tensor,
    weight_at: tl.tensor,
    offset_at: tl.tensor,
    design_at: tl.tensor,
    table_at: tl.tensor,
    mean_at: tl.tensor,
    curvature_at: tl.tensor,
    evidence_at: tl.tensor,
    by_offset_at: tl.tensor,
    by_design_at: tl.tensor,
    by_weight_at: tl.tensor,
    gain_at: tl.tensor,
    info_at: tl.tensor,
    rows: tl.tensor,
    size: tl.tensor,
    steps: tl.tensor,
    tolerance: tl.tensor,
    likelihood: tl.constexpr,
    variational: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """`table_at` holds 16 quadrature nodes, their weights, and 8 lengths for the line search."""
    head = tl.program_id(0).to(tl.int64)
    row, column = tl.arange(0, height), tl.arange(0, width)
    by_row, real = head * rows + row, row < rows
    by_entry = by_row[:, None] * size + column[None, :]
    inside = real[:, None] & (column < size)[None, :]
    given = (
        tl.load(value_at + by_row, real, 0.0),
        tl.load(weight_at + by_row, real, 0.0),
        tl.load(design_at + by_entry, inside, 0.0),
    )
    z = tl.load(offset_at + by_row, real, 0.0)
    lengths = tl.load(table_at + 32 + tl.arange(0, 8))
    if variational:
        rule = tl.load(table_at + tl.arange(0, 16)), tl.load(table_at + 16 + tl.arange(0, 16))
        solution = _variational(given, z, size, steps, lengths, rule, tolerance, likelihood)
    else:
        solution = _laplace(given, z, size, steps, lengths, likelihood)

    u, curvature, evidence, by_offset, by_design, by_weight, gain, logdet = solution
    tl.store(mean_at + head * size + column, u, column < size)
    tl.store(curvature_at + by_row, curvature, real)
    tl.store(evidence_at + head, evidence)
    tl.store(by_offset_at + by_row, by_offset, real)
    tl.store(by_design_at + by_entry, by_design, inside)
    tl.store(by_weight_at + by_row, by_weight, real)
    tl.store(gain_at + head, gain)
    tl.store(info_at + head, tl.where(tl.abs(logdet) < float("inf"), 0, 1))
