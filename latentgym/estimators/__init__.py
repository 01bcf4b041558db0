"""The estimator contract, the plugin registry and the built-in estimators."""
