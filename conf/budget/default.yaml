# Totals for the run, across resumes. The first one reached ends it; null is no limit.
minutes: auto # For each shape: up to a plateau, within 1.5, for the tuner alone; 30 with a model.
trials: null
usd: auto # 5.
tokens: null
replies: null
