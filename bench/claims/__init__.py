"""The paper's claims, measured on the problems whose Q* is known.

Each study has a `FULL` and a `QUICK` plan, `measure(plan)`, which yields one row per result, and
`report(rows)`, which prints tables and returns a figure.
"""
