"""Neural sequence models as estimators. Fitting and running them needs PyTorch."""
