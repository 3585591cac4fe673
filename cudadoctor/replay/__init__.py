"""Reruns a cell on the CPU, in a worker process.

`session` and `process` run in the kernel. `worker` and the packages `cuda`, `checking` and `sandbox`
run only in the worker, and patch it freely.
"""
