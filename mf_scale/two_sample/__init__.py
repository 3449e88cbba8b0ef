"""Whether two samples come from one distribution, by the maximum mean discrepancy."""
