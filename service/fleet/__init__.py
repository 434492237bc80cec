"""Workers in other processes, reached through Celery and Redis."""
