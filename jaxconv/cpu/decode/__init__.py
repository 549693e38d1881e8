"""One step of a depthwise stream, as in decoding with Mamba, where moving data is the cost."""
