# Totals for the run, across resumes. The first one reached ends it; null is no limit.
# auto minutes: for the tuner alone, up to a plateau within 1.5 a shape, or 8 for a whole model.
# With a language model, 30 a shape or a whole model.
minutes: auto
trials: null
usd: auto # 5.
tokens: null
replies: null
build_minutes: 10 # Not a total: the most for one profile, compilation or check of a whole model.
