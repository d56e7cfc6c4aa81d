"""A real Kubernetes in a network namespace, for the tests, the demo and the benchmark."""
