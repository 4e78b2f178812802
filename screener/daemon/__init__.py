"""The daemon: schedule, queue, workers and HTTP."""
