"""The policy of a fitted Q: deciding, explaining, exporting and diagnosing."""
