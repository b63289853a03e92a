"""The ranks of a job: their launch environment, process group and collectives."""
