# One launcher on each machine. Give each its --machine_rank and the first one's address:
#   accelerate launch --config_file launch/multi_node.yaml \
#       --machine_rank K --main_process_ip ADDRESS -m rfs_dist --subsets all
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16  # on all machines together
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"
