"""The design review's appendix, made from spec/, the checks and the counterexamples."""
