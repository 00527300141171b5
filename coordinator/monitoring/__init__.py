"""Run monitoring: the status file, the history, the terminal table, the web page and Prometheus metrics."""
