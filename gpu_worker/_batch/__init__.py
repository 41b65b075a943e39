"""The files of a batch job: the prompts that users hand us, and the answers that we store."""
