"""Marks for tests whose logs are poor on purpose. Each lets one kind of `DataWarning` pass."""

import pytest


def _ignoring(start):
    return pytest.mark.filterwarnings(f"ignore:{start}:mf_scale.DataWarning")


few_agents = _ignoring("Too few agents. with about")
lone_agents = _ignoring("Too few agents. each population has one")
rare_actions = _ignoring("Barely logged")
no_signal = _ignoring("The populations explain only")
short_log = _ignoring("This evaluation cannot be trusted. The log is so short")
unsteady_refits = _ignoring("This evaluation cannot be trusted. Refits on parts")
empty_rows = _ignoring("Rows without a state")
poor_policy = _ignoring("The policy may be poor")
skipped_steps = _ignoring("Steps of episode")
