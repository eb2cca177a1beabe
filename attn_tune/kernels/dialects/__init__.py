"""What differs between targets inside a kernel: launches, number formats, and the cooperation of threads."""
