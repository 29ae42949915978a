"""What a run writes for people and for programs, from its result and its journals."""
