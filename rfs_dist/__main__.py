from rfs_dist.cli import main

main()
