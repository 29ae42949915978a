# @package hydra.launcher
timeout_min: 525600 # Every job starts at once and waits for a device. Its budget ends it.
