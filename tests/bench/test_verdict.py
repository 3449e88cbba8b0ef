"""The counts of the benchmark of verdicts."""

from bench.verdict import Case, Gain, goals


def test_each_verdict_is_counted_against_its_truth():
    right, wrong = Gain(0.5, 0.6, 0.4, 0.8, True), Gain(-0.3, 0.2, 0.1, 0.3, True)
    doubted = wrong._replace(trusted=False)
    found = [("deploy", right), ("deploy", wrong), ("log more", doubted), ("log more", right)]
    cases = [Case(0, None, said, gain, [doubted, gain], 2, None) for said, gain in found]
    counts = [row[1] for row in goals(cases)[:7]]
    assert counts == ["1 of 2", "1 of 2", "1 of 2", "0 of 4", "1 of 2", "1 of 2", "2 of 3"]
