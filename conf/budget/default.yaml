# Totals for the run, across resumes. The first one reached ends it; null is no limit.
minutes: 1.5
trials: null
