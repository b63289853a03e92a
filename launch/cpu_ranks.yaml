# Several ranks on one machine's CPUs; add --device cpu if it has GPUs too.
# MULTI_GPU is intentional: it is the type for which Accelerate starts several processes without
# MPI. With MULTI_CPU or --cpu it silently starts one.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
main_process_port: 0  # any free port, so that jobs can share a machine
mixed_precision: "no"
