"""Who is in a job: where its ranks run, how they are started, and how they meet."""
