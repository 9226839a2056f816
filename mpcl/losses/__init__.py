"""One file per loss: its maths, from comm and kernels. Knows nothing of microbatches' schedules."""
