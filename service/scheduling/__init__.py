"""When and where a job runs: admission, queues and placement."""
