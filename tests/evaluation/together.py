"""Several policies on one log, which then share the tuning."""

from mf_scale.evaluation.offline import estimate_offline, prepared
from mf_scale.evaluation.policies import as_policy


def evaluated(policies, log, **options):
    policies = list(map(as_policy, policies))
    found = estimate_offline(policies, prepared(policies, log, None, **options))
    return [each.evaluation(0) for each in found]
