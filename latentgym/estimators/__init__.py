"""The estimator contract, the plugin registry and the estimators that we ship."""
