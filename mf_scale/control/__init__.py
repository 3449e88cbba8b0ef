"""Mean-field control: one rule that gives each agent its own action."""
