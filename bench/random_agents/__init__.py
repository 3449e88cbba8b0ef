"""Random problems in which each agent gets its own action, and whose optimum is known."""

from bench.random_agents.problem import Problem
from bench.random_agents.traits import Traits

__all__ = ["Problem", "Traits"]
