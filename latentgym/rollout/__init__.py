"""Excitation signals, policies and the collector."""
