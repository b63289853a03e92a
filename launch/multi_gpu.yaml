# One rank a GPU on one machine. launch/run.sh sets num_processes to the number of GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
main_process_port: 0  # any free port, so that jobs can share a machine
mixed_precision: "no"  # --dtype decides
