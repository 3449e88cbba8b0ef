"""Default fits on a late effect, a sharp clock and many idle columns."""

import numpy as np

import mf_scale as mf


def serve(choose, episodes, seed):
    """Agents, actions and rewards by episode and step. Help halves a growing load two steps later."""
    rng, steps = np.random.default_rng(seed), []
    load, underway = rng.random(episodes), np.zeros((episodes, 2), int)
    for _ in range(51):
        agents = 3 * load[:, None, None] + rng.normal(size=(episodes, 300, 1))
        sent = choose(agents, underway, rng)
        steps.append((agents, sent, -2 * load**2 - 0.3 * sent))
        load = load + 0.06 - 0.5 * load * underway[:, 0] + 0.03 * rng.normal(size=episodes)
        load, underway = load.clip(0, 1), np.c_[underway[:, 1], sent]
    return [np.stack(each, 1) for each in zip(*steps, strict=True)]


def dispatcher(agents, underway, rng):
    """Allows for the help that is under way, and acts at random three times in ten."""
    usual = agents.mean((1, 2)) / 3 * 0.5 ** underway.sum(1) > 0.25
    return np.where(rng.random(len(agents)) < 0.3, rng.integers(2, size=len(agents)), usual)


def test_help_that_arrives_two_steps_late_is_still_sent():
    def value(choose):
        return (serve(choose, 200, seed=1)[2] @ 0.9 ** np.arange(51)).mean()

    agents, actions, rewards = serve(dispatcher, 40, seed=0)
    columns = agents[:, :-1], actions[:, :-1], rewards[:, :-1], agents[:, 1:]
    data = mf.Transitions(*map(np.concatenate, columns), episodes=np.arange(40).repeat(50))
    model = mf.MFFQI(0.9).fit(data)
    controller, logged = model.controller(), value(dispatcher)
    assert value(lambda agents, *_: model.predict(agents)) > logged - 1
    assert value(lambda agents, *_: controller.step(agents)) > logged - 0.1


def test_it_acts_at_the_two_hours_when_acting_pays():
    rng, count = np.random.default_rng(0), 2400
    hours = np.arange(count + 1)[:, None] % 24
    means, actions = rng.normal(size=(count, 1, 1)), rng.integers(2, size=count)
    moved = 0.7 * means + 0.7 * rng.normal(size=means.shape)
    before, after = (
        mf.Populations(centres + rng.normal(size=(count, 200, 1)), context=hour)
        for centres, hour in ((means, hours[:-1]), (moved, hours[1:]))
    )
    pays = np.isin(hours[:-1, 0], [7, 18])
    rewards = means.ravel() + actions * np.where(pays, 2, -0.5) + 0.3 * rng.normal(size=count)
    acts = mf.MFFQI(0.9).fit(mf.Transitions(before, actions, rewards, after)).predict(before)
    assert acts[pays].mean() > 0.8
    assert acts[~pays].mean() < 0.1


def test_one_column_of_64_decides():
    def gains(means):
        return -((means[:, 0, :1] - [-1.5, 0, 1.5]) ** 2)

    rng, rows, shape = np.random.default_rng(0), np.arange(500), (500, 50, 64)
    means, actions = rng.normal(size=(500, 1, 64)), rng.integers(3, size=500)
    moved = 0.7 * means + 0.7 * rng.normal(size=means.shape)
    states = means + rng.normal(size=shape)
    rewards = gains(means)[rows, actions] + 0.3 * rng.normal(size=500)
    data = mf.Transitions(states, actions, rewards, moved + rng.normal(size=shape))
    new = rng.normal(size=means.shape)
    chosen, table = mf.MFFQI(0.9).fit(data).predict(new + rng.normal(size=shape)), gains(new)
    lost = table.max(1, keepdims=True) - table
    assert lost[rows, chosen].mean() < 0.15 * lost.mean()
