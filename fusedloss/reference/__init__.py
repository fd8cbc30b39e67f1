"""The reference: each loss in whole-tensor torch operations, on any device and under any tracer or transform."""
