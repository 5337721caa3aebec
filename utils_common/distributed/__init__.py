"""All calls of torch.distributed, and the threads that end a stuck process."""
