"""Assessing policies that give each agent its own action."""
