"""Reads other tools' problems: MIOpenDriver's and benchdnn's commands, and oneDNN's logs."""
