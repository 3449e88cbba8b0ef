"""Classic control tasks, each as a population of one fully observed agent."""

import numpy as np

import mf_scale as mf


class Task:
    """`step` maps (m, d) states and (m,) actions to next states, rewards and terminal flags."""

    gamma = 0.95
    actions: int
    length: int  # Steps after which an episode is cut off.

    def observe(self, states):
        return states

    def play_at_random(self, n, seed):
        rng, rows = np.random.default_rng(seed), []
        state, age = self.start(1, rng), 0
        for action in rng.integers(self.actions, size=(n, 1)):
            after, reward, ended = self.step(state, action)
            rows.append((self.observe(state), action, reward, self.observe(after), ended))
            is_over = ended[0] or age + 1 == self.length
            state, age = (self.start(1, rng), 0) if is_over else (after, age + 1)
        states, actions, rewards, next_states, ends = map(np.concatenate, zip(*rows, strict=True))
        return mf.Transitions(states[:, None], actions, rewards, next_states[:, None], ends)

    def mean_return(self, predict, seed, episodes=32):
        """Undiscounted, over one episode's length."""
        states = self.start(episodes, np.random.default_rng([seed, 1]))
        total, is_running = np.zeros(episodes), np.ones(episodes, dtype=bool)
        for _ in range(self.length):
            after, rewards, ended = self.step(states, predict(self.observe(states)[:, None]))
            total += rewards * is_running
            is_running &= ~ended
            states = np.where(is_running[:, None], after, states)
        return total.mean()


class CartPole(Task):
    """Each step with the pole up and the cart on the track pays 1."""

    actions, length = 2, 500

    def start(self, count, rng):
        return rng.uniform(-0.05, 0.05, (count, 4))

    def step(self, states, actions):
        _, speed, angle, spin = states.T
        push = (20 * actions - 10 + 0.05 * spin**2 * np.sin(angle)) / 1.1
        turn = (9.8 * np.sin(angle) - push * np.cos(angle)) / (2 / 3 - np.cos(angle) ** 2 / 22)
        rates = np.column_stack([speed, push - turn * np.cos(angle) / 22, spin, turn])
        after = states + 0.02 * rates
        has_failed = (np.abs(after[:, 0]) > 2.4) | (np.abs(after[:, 2]) > np.radians(12))
        return after, np.ones(len(states)), has_failed


class Pendulum(Task):
    """Swing up and balance, with a torque too weak to lift the pendulum directly."""

    actions, length = 3, 200

    def start(self, count, rng):
        return rng.uniform((-np.pi, -1), (np.pi, 1), (count, 2))

    def observe(self, states):
        return np.column_stack([np.cos(states[:, 0]), np.sin(states[:, 0]), states[:, 1]])

    def step(self, states, actions):
        (angle, spin), torque = states.T, 2.0 * (actions - 1)
        cost = ((angle + np.pi) % (2 * np.pi) - np.pi) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        spin = (spin + 0.05 * (15 * np.sin(angle) + 3 * torque)).clip(-8, 8)
        return np.column_stack([angle + 0.05 * spin, spin]), -cost, np.zeros(len(states), bool)


class MountainCar(Task):
    """Rock out of a valley. Episodes start anywhere, or random play would never reach the top."""

    gamma, actions, length = 0.99, 3, 100

    def start(self, count, rng):
        return rng.uniform((-1.2, -0.07), (0.5, 0.07), (count, 2))

    def step(self, states, actions):
        place, speed = states.T
        speed = (speed + 0.001 * (actions - 1) - 0.0025 * np.cos(3 * place)).clip(-0.07, 0.07)
        place = (place + speed).clip(min=-1.2)
        speed = np.where(place > -1.2, speed, speed.clip(min=0))
        return np.column_stack([place, speed]), -np.ones(len(states)), place >= 0.5
