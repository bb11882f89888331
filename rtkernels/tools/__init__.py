"""What the `rtkernels` command does."""
