"""Runs each job on Slurm, and requeues it when a time limit or a preemption ends its allocation."""
