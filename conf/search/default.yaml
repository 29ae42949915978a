random_trials: 3 # For each kernel, before the tuner's model takes over. The first is the defaults.
exploration: 1.5 # How many standard deviations of doubt count in a configuration's favour.
untimed_trials: 3 # For each kernel, where there is no device to time on.
compilers: null # Compile processes. null: three quarters of the cores, and at most 12.
short_trials: 12 # For a rewrite that works, and is not far behind.
long_trials: 48 # In all, for one that then comes close to the leader.
