"""The worker process: it reads the streams, runs the pipeline and stores the results."""
