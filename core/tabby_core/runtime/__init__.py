"""What all parts of the server share: worker threads, child processes, the current request, and the log."""
