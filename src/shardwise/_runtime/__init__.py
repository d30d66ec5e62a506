"""The life of a job: joining the ranks, making their models equal, and ending."""
