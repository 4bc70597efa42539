# Curves and final scores, in the run's csv-logs/.
csv: {}
