"""Model updates requested while serving: the inbox and the job queue."""
