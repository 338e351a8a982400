"""The host side: checks, tasks, batches, devices, interruption and the files of a run."""
