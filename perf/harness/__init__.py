"""The benchmark harness behind perf/run."""
