"""The benchmark of the control plane."""
