"""A cautious plan on anchors, its expected loss, and the filter that runs it. Start at `plan`."""
