deterministic: false # Reject kernels whose repeats are not bit-identical.
compile_seconds: 60
call_seconds: 30
memory_gb: null # Host memory for each process that loads kernels. null: half of the machine's.
