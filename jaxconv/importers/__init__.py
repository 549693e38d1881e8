"""Reads problems that were written for other tools: MIOpenDriver and oneDNN's benchdnn."""
