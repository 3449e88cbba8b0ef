"""The public estimators. Each `fit` lists the stages that it runs."""
