"""Runs code again on the CPU, in a worker process.

The files here run in the caller, which alone decides a verdict. `worker/` runs in the other process.
`job`, `result` and `system` are what the two share.
"""
