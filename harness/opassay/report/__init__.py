"""Reports. They read findings and nothing else."""
