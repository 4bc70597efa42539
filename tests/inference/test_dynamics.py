import pytest
import torch

from ldr.inference.dynamics import Schedule, advance, initial_state


def run(gradient_of, size, schedule, chains=1):
    state, draws = initial_state(torch.ones(chains, size)), []
    for _ in range(schedule.steps):
        gradient = gradient_of(state)
        state = advance(state, schedule, gradient[:, 0] * 0, gradient, torch.ones(size), None)
        if schedule.keeps(state.step):
            draws.append(state.last_finite)
    return state, draws


def test_draws_from_a_strongly_correlated_posterior_have_its_covariance():
    scales = torch.logspace(-2, -0.3, 100)
    pairs = torch.block_diag(*[torch.tensor([[1, 0.95], [0.95, 1]])] * 50)
    precision = torch.linalg.inv(pairs) / scales[:, None] / scales
    schedule = Schedule(2000, sampled=True, learning_rate=0.05, draws=100)
    _, draws = run(lambda state: -state.position @ precision, 100, schedule, chains=96)
    standard = torch.cat(draws) / scales
    torch.testing.assert_close(standard.var(0), torch.ones(100), atol=0.2, rtol=0)
    correlations = torch.corrcoef(standard.T).diagonal(1)[::2]
    torch.testing.assert_close(correlations, torch.full((50,), 0.95), atol=0.015, rtol=0)


def test_the_step_size_shrinks_until_gradient_noise_does_not_heat_the_chain():
    def sample(noise):
        schedule = Schedule(2000, sampled=True, learning_rate=0.05, draws=20)
        return run(lambda s: -s.position + noise * torch.randn(1, 500), 500, schedule)

    (quiet, _), (noisy, draws) = sample(0.0), sample(2.0)
    assert noisy.step_size < quiet.step_size / 2
    assert torch.cat(draws).var().item() == pytest.approx(1, abs=0.2)


def test_a_diverged_chain_goes_back_and_the_others_go_on():
    schedule = Schedule(50, sampled=True, learning_rate=0.05)
    state, _ = run(lambda state: -state.position, 4, schedule, chains=2)
    gradient = -state.position
    gradient[0, 1] = torch.inf
    after = advance(state, schedule, torch.zeros(2), gradient, torch.ones(4), None)
    assert all(field.isfinite().all() for field in after[1:])
    assert torch.equal(after.position[0], state.last_finite[0])
    assert after.step_size[0] == state.step_size[0] / 2
    assert after.divergences.flatten().tolist() == [1, 0]
    assert torch.equal(after.last_finite[1], state.position[1])


def test_a_point_estimate_reaches_the_mode():
    state, draws = run(
        lambda s: 100 * (3 - s.position), 2, Schedule(300, False, learning_rate=0.05)
    )
    torch.testing.assert_close(state.position, torch.full((1, 2), 3.0), atol=1e-3, rtol=0)
    assert not draws


@pytest.mark.parametrize(("steps", "draws"), [(1000, 32), (57, 7), (100, 1)])
def test_the_schedule_keeps_the_draws_asked_for_and_ends_on_one(steps, draws):
    schedule = Schedule(steps, sampled=True, learning_rate=0.05, draws=draws)
    kept = [step for step in range(1, steps + 1) if schedule.keeps(step)]
    assert (len(kept), kept[-1]) == (draws, steps) and kept[0] > schedule.burn_in
