"""The experiments of Sattar et al. (ICML 2026), written on the public API."""
